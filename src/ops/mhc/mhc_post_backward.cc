#include <vector>

#include "core/build.h"
#include "ops/mhc/backward.h"

namespace tilewright {
namespace mhc {
namespace {

void check_outputs(Checks& check, const TensorView& grad, const Inputs& inputs,
                   const MhcPostGradients& out) {
  if (out.h_res.has_value() != inputs.h_res.has_value()) {
    check.fail("out.h_res must be given exactly if h_res is, got only ",
               out.h_res ? "out.h_res" : "h_res");
  }
  struct Pair {
    Argument input;
    const char* name;
    TensorView written;
  };
  std::vector<Pair> pairs{{{"x", inputs.x}, "out.x", out.x},
                          {{"h_out", inputs.h_out}, "out.h_out", out.h_out},
                          {{"h_post", inputs.h_post}, "out.h_post", out.h_post}};
  if (inputs.h_res && out.h_res) {
    pairs.push_back({{"h_res", *inputs.h_res}, "out.h_res", *out.h_res});
  }
  for (const Pair& pair : pairs) {
    const Argument written{pair.name, pair.written};
    check.tensor_like(written, pair.input);
    check.shape(written, pair.input->shape, pair.input);
    check.writable(written, {{"grad", grad}});
    for (const Pair& other : pairs) {
      check.separate(written, other.input);
      if (&other < &pair) check.separate(written, {other.name, other.written});
    }
  }
}

/// Nothing is written to an empty output, so it needs no stand-in.
Output staged_output(Staging& call, const MutableTensorView& view, int dense_axes) {
  return element_count(view) == 0 ? Output{view, std::nullopt} : call.output(view, dense_axes);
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
      out_x(staged_output(call, out.x, 1)),
      out_h_out(staged_output(call, out.h_out, 1)),
      out_h_post(staged_output(call, out.h_post, 1)),
      out_h_res(out.h_res ? staged_output(call, *out.h_res, 2)
                          : Output{out_h_post.view, std::nullopt}) {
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
