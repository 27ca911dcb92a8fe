#include "core/build.h"
#include "ops/mhc/pre/pre_backward.h"
#include "ops/mhc/results.h"

namespace tilewright {
namespace mhc {

void check_inputs(Checks& check, const PreBackwardInputs& inputs) {
  const MhcIncomingGradients& grad = inputs.grad;
  const PreSpecs specs = check_inputs(check, inputs.forward);
  if (grad.h_post) check_not_head(check, inputs.forward, "grad.h_post");
  if (grad.h_res) check_not_head(check, inputs.forward, "grad.h_res");
  check_expected(check, like({"grad.x", grad.x}, {"x", inputs.forward.x}));
  check_expected(check, {{"grad.h_in", grad.h_in}, specs.h_in});
  check_expected(check, {{"grad.h_pre", grad.h_pre}, specs.gates});
  check_expected(check, {{"grad.h_post", grad.h_post}, specs.gates});
  check_expected(check, {{"grad.h_res", grad.h_res}, specs.h_res});
  check_expected(check, {{"projection", inputs.projection}, specs.projection});
}

StagedPreBackward::StagedPreBackward(Staging& call, const PreBackwardInputs& inputs,
                                     const MhcPreGradients& out)
    : grad_x(staged(call, inputs.grad.x, 1)),
      grad_h_in(staged(call, inputs.grad.h_in, 1)),
      grad_h_pre(staged(call, inputs.grad.h_pre, 1)),
      grad_h_post(staged(call, inputs.grad.h_post, 1)),
      grad_h_res(staged(call, inputs.grad.h_res, 2)),
      x(call.input(inputs.forward.x, 1)),
      parameters(staged(call, inputs.forward.parameters)),
      projection(call.input(inputs.projection, 1)),
      out_x(call.output(out.x, 1)),
      out_weight(staged(call, out.weight, 1)),
      out_scale(call.output(out.scale, 1)),
      out_bias(call.output(out.bias, 1)) {}

void StagedPreBackward::finish(const Staging& call) const {
  for (const Output* out : {&out_x, &out_weight, &out_scale, &out_bias}) call.finish(*out);
}

}  // namespace mhc

void mhc_pre_backward(const MhcIncomingGradients& grad, const TensorView& x,
                      const MhcParameters& parameters, const TensorView& projection,
                      const MhcPreGradients& out, const MhcOptions& options,
                      const Context& context) {
  using mhc::like;
  Checks check(mhc::pre_backward_name);
  const mhc::PreBackwardInputs inputs{grad, {x, parameters, options}, projection};
  check_inputs(check, inputs);
  const mhc::Named weight{"weight", parameters.weight};
  const mhc::Named scale{"scale", parameters.scale};
  const mhc::Named bias{"bias", parameters.bias};
  mhc::check_results(
      check,
      {like({"out.x", out.x}, {"x", x}, "grad.x"), like({"out.weight", out.weight}, weight),
       like({"out.scale", out.scale}, scale), like({"out.bias", out.bias}, bias)},
      {{"grad.x", grad.x},
       {"grad.h_in", grad.h_in},
       {"grad.h_pre", grad.h_pre},
       {"grad.h_post", grad.h_post},
       {"grad.h_res", grad.h_res},
       {"x", x},
       weight,
       scale,
       bias,
       {"projection", projection}});
  if constexpr (has_cuda) {
    if (is_gpu(x.device)) return backward_on_cuda(inputs, out, context);
  }
  backward_on_cpu(inputs, out, context);
}

}  // namespace tilewright
