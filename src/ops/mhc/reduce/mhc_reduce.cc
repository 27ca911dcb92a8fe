// The public mhc_reduce and its backward pass: their checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mhc/reduce/reduce.h"

namespace tilewright {

ResultSpec mhc::check_inputs(Checks& check, const ReduceInputs& inputs) {
  check_streams(check, inputs.x);
  const Shape shape = shape_of(inputs.x);
  check.tensor({"h_pre", inputs.h_pre}, {DType::float32});
  check.shape({"h_pre", inputs.h_pre}, per_token(inputs.x, {shape.streams}), {"x", inputs.x});
  return {inputs.x.dtype, per_token(inputs.x, {shape.width})};
}

void mhc::check_results_and_run(const Checked<ReduceInputs>& checked, const MutableTensorView& out,
                                const Context& context) {
  Checks check = checked.checks();
  const ReduceInputs& inputs = checked.inputs();
  check.results({Expected::as("out", out, checked.specs())},
                {{"x", inputs.x}, {"h_pre", inputs.h_pre}});
  if (element_count(out) == 0) return;
  dispatch(checked.op(), out.device, context, [&](auto& call) { run(call, inputs, out); });
}

void mhc_reduce(const TensorView& x, const TensorView& h_pre, const MutableTensorView& out,
                const Context& context) {
  check_results_and_run(Checked(mhc::reduce_name, mhc::ReduceInputs{x, h_pre}), out, context);
}

void mhc_reduce_backward(const TensorView& grad, const TensorView& x, const TensorView& h_pre,
                         const MhcReduceGradients& out, const Context& context) {
  Checks check(mhc::reduce_backward_name);
  const mhc::ReduceInputs inputs{x, h_pre};
  check.optional_tensor(Expected::as("grad", grad, check_inputs(check, inputs)));
  check.results({Expected::like("out.x", out.x, x), Expected::like("out.h_pre", out.h_pre, h_pre)},
                {{"grad", grad}, {"x", x}, {"h_pre", h_pre}});
  if (element_count(h_pre) == 0) return;
  dispatch(mhc::reduce_backward_name, x.device, context,
           [&](auto& call) { mhc::run_backward(call, grad, inputs, out); });
}

}  // namespace tilewright
