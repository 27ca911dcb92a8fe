#include "core/build.h"
#include "ops/mhc/reduce/reduce.h"
#include "ops/mhc/results.h"

namespace tilewright {

ResultSpec mhc::check_inputs(Checks& check, const ReduceInputs& inputs) {
  check_streams(check, inputs.x);
  const Shape shape = shape_of(inputs.x);
  check.tensor({"h_pre", inputs.h_pre}, {DType::float32});
  check.shape({"h_pre", inputs.h_pre}, per_token(inputs.x, {shape.streams}), {"x", inputs.x});
  return {inputs.x.dtype, per_token(inputs.x, {shape.width})};
}

void mhc_reduce(const TensorView& x, const TensorView& h_pre, const MutableTensorView& out,
                const Context& context) {
  Checks check(mhc::reduce_name);
  const mhc::ReduceInputs inputs{x, h_pre};
  mhc::check_results(check, {{{"out", out}, check_inputs(check, inputs)}},
                     {{"x", x}, {"h_pre", h_pre}});
  if (element_count(out) == 0) return;
  if constexpr (has_cuda) {
    if (is_gpu(x.device)) return run_on_cuda(inputs, out, context);
  }
  run_on_cpu(inputs, out, context);
}

void mhc_reduce_backward(const TensorView& grad, const TensorView& x, const TensorView& h_pre,
                         const MhcReduceGradients& out, const Context& context) {
  Checks check(mhc::reduce_backward_name);
  const mhc::ReduceInputs inputs{x, h_pre};
  mhc::check_expected(check, {{"grad", grad}, check_inputs(check, inputs)});
  mhc::check_results(check,
                     {mhc::like({"out.x", out.x}, {"x", x}),
                      mhc::like({"out.h_pre", out.h_pre}, {"h_pre", h_pre})},
                     {{"grad", grad}, {"x", x}, {"h_pre", h_pre}});
  if (element_count(h_pre) == 0) return;
  if constexpr (has_cuda) {
    if (is_gpu(x.device)) return backward_on_cuda(grad, inputs, out, context);
  }
  backward_on_cpu(grad, inputs, out, context);
}

}  // namespace tilewright
