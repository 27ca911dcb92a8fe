#include "tilewright/finite.h"

#include "core/build.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright {

void finite::scan(ScanList& list, Progress done, const MutableTensorView& out,
                  const Context& context) {
  list.check_output(out);
  if constexpr (has_cuda) {
    if (is_gpu(out.device)) return run_on_cuda(list, out, context);
  }
  run_on_cpu(list, done, out, context);
}

void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context) {
  finite::ScanList list(tensors.size());
  for (const TensorView& tensor : tensors) list.add(tensor);
  finite::scan(list, {}, out, context);
}

}  // namespace tilewright
