// The public mhc_post: its checks, and the choice of back end.
#include "tilewright/mhc.h"

#include "ops/dispatch.h"
#include "ops/mhc/post/post.h"

namespace tilewright {
namespace mhc {

void check_inputs(Checks& check, const PostInputs& inputs) {
  check_streams(check, inputs.x);
  const Argument x{"x", inputs.x};
  const Dims tokens = slice(x->shape, 0, inputs.token_axes());
  const Shape shape = inputs.shape();
  if (inputs.h_res) {
    const Argument h_res{"h_res", *inputs.h_res};
    check.tensor(h_res, {DType::float32});
    check.shape(h_res, joined(tokens, {shape.streams, shape.streams}), x);
  }
  const Argument h_out{"h_out", inputs.h_out};
  check.tensor_like(h_out, x);
  check.shape(h_out, appended(tokens, shape.width), x);
  const Argument h_post{"h_post", inputs.h_post};
  check.tensor(h_post, {DType::float32});
  check.shape(h_post, appended(tokens, shape.streams), x);
}

ResultSpec result_spec(const PostInputs& inputs) {
  Checks check(post_name);
  check_inputs(check, inputs);
  return {inputs.x.dtype, inputs.x.shape};
}

}  // namespace mhc

void mhc_post(const TensorView& x, const std::optional<TensorView>& h_res, const TensorView& h_out,
              const TensorView& h_post, const MutableTensorView& out, const Context& context) {
  Checks check(mhc::post_name);
  const mhc::PostInputs inputs{x, h_res, h_out, h_post};
  mhc::check_inputs(check, inputs);
  const TensorView written = out;
  check.tensor_like({"out", written}, {"x", x});
  check.shape({"out", written}, x.shape, {"x", x});
  check.writable({"out", written}, {{"h_out", h_out}, {"h_post", h_post}}, Argument{"x", x});
  if (h_res) check.separate({"out", written}, {"h_res", *h_res});
  if (element_count(out) == 0) return;
  dispatch(mhc::post_name, out.device, context, [&](auto& call) { mhc::run(call, inputs, out); });
}

}  // namespace tilewright
