// The public mhc_post_backward: its checks, and the staging that its back ends share.
#include "ops/dispatch.h"
#include "ops/mhc/post/post_backward.h"

namespace tilewright {
namespace mhc {
namespace {

void check_outputs(Checks& check, const TensorView& grad, const PostInputs& inputs,
                   const MhcPostGradients& out) {
  if (out.h_res.has_value() != inputs.h_res.has_value()) {
    check.fail("out.h_res must be given exactly if h_res is, got only ",
               out.h_res ? "out.h_res" : "h_res");
  }
  check.results({Expected::like("out.x", out.x, inputs.x),
                 Expected::like("out.h_out", out.h_out, inputs.h_out),
                 Expected::like("out.h_post", out.h_post, inputs.h_post),
                 Expected::like("out.h_res", out.h_res, inputs.h_res.value_or(TensorView()))},
                {{"grad", grad},
                 {"x", inputs.x},
                 {"h_res", inputs.h_res},
                 {"h_out", inputs.h_out},
                 {"h_post", inputs.h_post}});
}

}  // namespace

void check_backward_inputs(Checks& check, const TensorView& grad, const PostInputs& inputs) {
  check_inputs(check, inputs);
  check.tensor_like({"grad", grad}, {"x", inputs.x});
  check.shape({"grad", grad}, inputs.x.shape, {"x", inputs.x});
}

StagedPostBackward::StagedPostBackward(Staging& call, const TensorView& grad_view,
                                       const PostInputs& inputs, const MhcPostGradients& out)
    : grad(call.input(grad_view, 1)),
      x(inputs.h_res ? call.input(inputs.x, 1) : grad),  // Without h_res, x is never read.
      h_out(call.input(inputs.h_out, 1)),
      h_post(call.input(inputs.h_post, 1)),
      out_x(call.output(out.x, 1)),
      out_h_out(call.output(out.h_out, 1)),
      out_h_post(call.output(out.h_post, 1)),
      out_h_res(out.h_res ? call.output(*out.h_res, 2) : out_h_post) {
  h_res = inputs.h_res ? call.input(*inputs.h_res, 2) : h_post;
}

}  // namespace mhc

void mhc_post_backward(const TensorView& grad, const TensorView& x,
                       const std::optional<TensorView>& h_res, const TensorView& h_out,
                       const TensorView& h_post, const MhcPostGradients& out,
                       const Context& context) {
  Checks check(mhc::post_backward_name);
  const mhc::PostInputs inputs{x, h_res, h_out, h_post};
  mhc::check_backward_inputs(check, grad, inputs);
  mhc::check_outputs(check, grad, inputs, out);
  if (element_count(h_out) == 0 && element_count(h_post) == 0) return;
  dispatch(mhc::post_backward_name, x.device, context,
           [&](auto& call) { mhc::run_backward(call, grad, inputs, out); });
}

}  // namespace tilewright
