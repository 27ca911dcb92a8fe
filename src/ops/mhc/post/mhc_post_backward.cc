#include "core/build.h"
#include "ops/mhc/post/post_backward.h"
#include "ops/mhc/results.h"

namespace tilewright {
namespace mhc {
namespace {

void check_outputs(Checks& check, const TensorView& grad, const Inputs& inputs,
                   const MhcPostGradients& out) {
  if (out.h_res.has_value() != inputs.h_res.has_value()) {
    check.fail("out.h_res must be given exactly if h_res is, got only ",
               out.h_res ? "out.h_res" : "h_res");
  }
  const Named x{"x", inputs.x};
  const Named h_res{"h_res", inputs.h_res};
  const Named h_out{"h_out", inputs.h_out};
  const Named h_post{"h_post", inputs.h_post};
  check_results(check,
                {like({"out.x", out.x}, x), like({"out.h_out", out.h_out}, h_out),
                 like({"out.h_post", out.h_post}, h_post), like({"out.h_res", out.h_res}, h_res)},
                {{"grad", grad}, x, h_res, h_out, h_post});
}

}  // namespace

void check_backward_inputs(Checks& check, const TensorView& grad, const Inputs& inputs) {
  check_inputs(check, inputs);
  check.tensor_like({"grad", grad}, {"x", inputs.x});
  check.shape({"grad", grad}, inputs.x.shape, {"x", inputs.x});
}

StagedBackward::StagedBackward(Staging& call, const TensorView& grad_view, const Inputs& inputs,
                               const MhcPostGradients& out)
    : grad(call.input(grad_view, 1)),
      x(inputs.h_res ? call.input(inputs.x, 1) : grad),  // the identity never reads it
      h_out(call.input(inputs.h_out, 1)),
      h_post(call.input(inputs.h_post, 1)),
      out_x(call.output(out.x, 1)),
      out_h_out(call.output(out.h_out, 1)),
      out_h_post(call.output(out.h_post, 1)),
      out_h_res(out.h_res ? call.output(*out.h_res, 2) : Output{out_h_post.view, std::nullopt}) {
  h_res = inputs.h_res ? call.input(*inputs.h_res, 2) : h_post;
}

void StagedBackward::finish(const Staging& call) const {
  for (const Output* out : {&out_x, &out_h_out, &out_h_post, &out_h_res}) call.finish(*out);
}

}  // namespace mhc

void mhc_post_backward(const TensorView& grad, const TensorView& x,
                       const std::optional<TensorView>& h_res, const TensorView& h_out,
                       const TensorView& h_post, const MhcPostGradients& out,
                       const Context& context) {
  Checks check(mhc::backward_name);
  const mhc::Inputs inputs{x, h_res, h_out, h_post};
  mhc::check_backward_inputs(check, grad, inputs);
  mhc::check_outputs(check, grad, inputs, out);
  if (element_count(h_out) == 0 && element_count(h_post) == 0) return;
  if constexpr (has_cuda) {
    if (is_gpu(x.device)) return mhc::backward_on_cuda(grad, inputs, out, context);
  }
  mhc::backward_on_cpu(grad, inputs, out, context);
}

}  // namespace tilewright
