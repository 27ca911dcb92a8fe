// The public scatter_mean_div: its checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/scatter/scatter.h"

namespace tilewright {
namespace scatter {
namespace {

void check_inputs(Checks& check, const TensorView& src, const TensorView& count) {
  check.tensor({"src", src}, floats);
  check.tensor({"count", count}, integers | DTypeSet{DType::float32});
  if (count.rank() > src.rank() || count.shape != slice(src.shape, 0, count.rank())) {
    check.fail("count must have a shape that is a prefix of src's ", src.shape, ", got ",
               count.shape);
  }
}

}  // namespace

ResultSpec div_result_spec(const TensorView& src, const TensorView& count) {
  Checks check(div_name);
  check_inputs(check, src, count);
  return {src.dtype, src.shape};
}

}  // namespace scatter

void scatter_mean_div(const TensorView& src, const TensorView& count, const MutableTensorView& out,
                      const Context& context) {
  Checks check(scatter::div_name);
  scatter::check_inputs(check, src, count);
  const TensorView written = out;
  check.tensor_like({"out", written}, {"src", src});
  check.shape({"out", written}, src.shape, {"src", src});
  check.writable({"out", written}, {{"count", count}}, Argument{"src", src});
  dispatch(scatter::div_name, out.device, context,
           [&](auto& call) { scatter::run_div(call, src, count, out); });
}

}  // namespace tilewright
