// The specification of mhc_sinkhorn and of its backward pass.
#include "ops/mhc/sinkhorn/reference_sinkhorn.h"

namespace tilewright::mhc {

Array<Sum> reference(const SinkhornJob& job) {
  const auto [tokens, n, width] = shape_of(job.logits);
  const Array<double> logits = to_doubles(job.logits);
  const Array<double> grad = job.grad ? to_doubles(*job.grad) : Array<double>(0);
  Array<Sum> out(logits.size());
  for (int64_t first = 0; first < logits.size(); first += n * n) {
    const ReferenceSinkhorn sinkhorn(&logits[first], n, job.options);
    if (job.grad) {
      sinkhorn.backward(&grad[first], &out[first]);
    } else {
      for (int64_t k = 0; k < n * n; ++k) out[first + k].add(sinkhorn.result(k));
    }
  }
  return out;
}

}  // namespace tilewright::mhc
