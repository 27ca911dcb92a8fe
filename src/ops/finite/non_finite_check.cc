// The public non_finite_check: its checks, and the choice of back end.
#include "tilewright/finite.h"

#include "ops/dispatch.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright {

void finite::scan(ScanList& list, Progress done, const MutableTensorView& out,
                  const Context& context) {
  list.check_output(out);
  dispatch(op_name, out.device, context, [&](auto& call) { run(call, list, done, out); });
}

void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context) {
  finite::ScanList list(tensors.size());
  for (const TensorView& tensor : tensors) list.add(tensor);
  finite::scan(list, {}, out, context);
}

}  // namespace tilewright
