// mhc_post_backward, between the public function and the back ends.
//
// With h_out as stream n of x, and h_post as row n of h_res, a token has n + 1 *sources*, each with
// n weights. Without h_res only the last source has any.
#pragma once

#include "core/staging.h"
#include "ops/back_ends.h"
#include "ops/mhc/post/post.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc {

inline constexpr const char* post_backward_name = "mhc_post_backward";

void check_backward_inputs(Checks& check, const TensorView& grad, const PostInputs& inputs);

/// The tensors as kernels need them: each stream is contiguous, and so are a token's coefficients.
struct StagedPostBackward {
  StagedPostBackward(Staging& call, const TensorView& grad_view, const PostInputs& inputs,
                     const MhcPostGradients& out);

  TensorView grad;
  TensorView x;
  TensorView h_res;  ///< Without an h_res, this is `h_post` and `out_h_res` is `out_h_post`.
  TensorView h_out;
  TensorView h_post;
  MutableTensorView out_x;
  MutableTensorView out_h_out;
  MutableTensorView out_h_post;
  MutableTensorView out_h_res;
};

void run_backward(cpu::Call& call, const TensorView& grad, const PostInputs& inputs,
                  const MhcPostGradients& out);
void run_backward(cuda::Call& call, const TensorView& grad, const PostInputs& inputs,
                  const MhcPostGradients& out);

struct PostGradients {
  Array<Sum> x;
  Array<Sum> h_res;  ///< Empty if the call had no h_res.
  Array<Sum> h_out;
  Array<Sum> h_post;
};

PostGradients backward_reference(const TensorView& grad, const PostInputs& inputs);

}  // namespace tilewright::mhc
