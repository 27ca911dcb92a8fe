// The public mhc_pre_backward: its checks, and the staging that its back ends share.
#include "ops/dispatch.h"
#include "ops/mhc/pre/pre_backward.h"

namespace tilewright {
namespace mhc {

void check_inputs(Checks& check, const PreBackwardInputs& inputs) {
  const MhcIncomingGradients& grad = inputs.grad;
  const PreSpecs specs = check_inputs(check, inputs.forward);
  if (grad.h_post) check_not_head(check, inputs.forward, "grad.h_post");
  if (grad.h_res) check_not_head(check, inputs.forward, "grad.h_res");
  check.optional_tensor(Expected::like("grad.x", grad.x, inputs.forward.x));
  check.optional_tensor(Expected::as("grad.h_in", grad.h_in, specs.h_in));
  check.optional_tensor(Expected::as("grad.h_pre", grad.h_pre, specs.gates));
  check.optional_tensor(Expected::as("grad.h_post", grad.h_post, specs.gates));
  check.optional_tensor(Expected::as("grad.h_res", grad.h_res, specs.h_res));
  check.optional_tensor(Expected::as("projection", inputs.projection, specs.projection));
}

StagedPreBackward::StagedPreBackward(Staging& call, const PreBackwardInputs& inputs,
                                     const MhcPreGradients& out)
    : grad_x(call.optional_input(inputs.grad.x, 1)),
      grad_h_in(call.optional_input(inputs.grad.h_in, 1)),
      grad_h_pre(call.optional_input(inputs.grad.h_pre, 1)),
      grad_h_post(call.optional_input(inputs.grad.h_post, 1)),
      grad_h_res(call.optional_input(inputs.grad.h_res, 2)),
      x(call.input(inputs.forward.x, 1)),
      parameters(staged(call, inputs.forward.parameters)),
      projection(call.input(inputs.projection, 1)),
      out_x(call.output(out.x, 1)),
      out_weight(call.optional_output(out.weight, 1)),
      out_scale(call.output(out.scale, 1)),
      out_bias(call.output(out.bias, 1)) {}

}  // namespace mhc

void mhc_pre_backward(const MhcIncomingGradients& grad, const TensorView& x,
                      const MhcParameters& parameters, const TensorView& projection,
                      const MhcPreGradients& out, const MhcOptions& options,
                      const Context& context) {
  Checks check(mhc::pre_backward_name);
  const mhc::PreBackwardInputs inputs{grad, {x, parameters, options}, projection};
  check_inputs(check, inputs);
  check.results({Expected::like("out.x", out.x, x, /*may_overwrite=*/"grad.x"),
                 Expected::like("out.weight", out.weight, parameters.weight),
                 Expected::like("out.scale", out.scale, parameters.scale),
                 Expected::like("out.bias", out.bias, parameters.bias)},
                {{"grad.x", grad.x},
                 {"grad.h_in", grad.h_in},
                 {"grad.h_pre", grad.h_pre},
                 {"grad.h_post", grad.h_post},
                 {"grad.h_res", grad.h_res},
                 {"x", x},
                 {"weight", parameters.weight},
                 {"scale", parameters.scale},
                 {"bias", parameters.bias},
                 {"projection", projection}});
  dispatch(mhc::pre_backward_name, x.device, context,
           [&](auto& call) { mhc::run_backward(call, inputs, out); });
}

}  // namespace tilewright
