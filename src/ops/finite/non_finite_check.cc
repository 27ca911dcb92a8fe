#include "tilewright/finite.h"

#include "core/build.h"
#include "ops/finite/finite.h"

namespace tilewright {

void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context) {
  Checks check(finite::op_name);
  const TensorView written = out;
  int64_t position = 0;
  for (const TensorView& tensor : tensors) {
    check.tensor({{"tensors", position++}, tensor}, finite::scanned_dtypes);
  }
  check.tensor({"out", written}, {DType::float32});
  check.shape({"out", written}, {1});
  position = 0;
  for (const TensorView& tensor : tensors) {
    check.separate({"out", written}, {{"tensors", position++}, tensor});
  }
  if constexpr (has_cuda) {
    if (is_gpu(out.device)) return finite::run_on_cuda(tensors, out, context);
  }
  finite::run_on_cpu(tensors, out, context);
}

}  // namespace tilewright
