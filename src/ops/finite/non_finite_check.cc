#include "tilewright/finite.h"

#include "ops/finite/finite.h"

namespace tilewright {

void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context) {
  Checks check(finite::op_name);
  const TensorView written = out;
  check.tensor({"out", written}, {DType::float32});
  check.shape({"out", written}, {1});
  int64_t position = 0;
  for (const TensorView& tensor : tensors) {
    const Argument argument{{"tensors", position++}, tensor};
    check.tensor(argument, finite::scanned_dtypes);
    check.separate({"out", written}, argument);
  }
  finite::run_on_cpu(tensors, out, context);
}

}  // namespace tilewright
