// mhc_post_backward, between the public function and the back ends.
//
// With h_out as stream n of x, and h_post as row n of h_res, a token has n + 1 *sources*, each with
// n weights. Without h_res only the last source has any.
#pragma once

#include "core/staging.h"
#include "ops/mhc/post/post.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc {

inline constexpr const char* backward_name = "mhc_post_backward";

void check_backward_inputs(Checks& check, const TensorView& grad, const Inputs& inputs);

/// Streams have no gaps, and nor have a token's coefficients.
struct StagedBackward {
  StagedBackward(Staging& call, const TensorView& grad_view, const Inputs& inputs,
                 const MhcPostGradients& out);

  void finish(const Staging& call) const;

  TensorView grad;
  TensorView x;
  TensorView h_res;  ///< For the identity, this and `out_h_res` repeat those of h_post.
  TensorView h_out;
  TensorView h_post;
  Output out_x;
  Output out_h_out;
  Output out_h_post;
  Output out_h_res;
};

void backward_on_cpu(const TensorView& grad, const Inputs& inputs, const MhcPostGradients& out,
                     const Context& context);
void backward_on_cuda(const TensorView& grad, const Inputs& inputs, const MhcPostGradients& out,
                      const Context& context);

struct ReferenceGradients {
  Array<Sum> x;
  Array<Sum> h_res;  ///< Empty for the identity.
  Array<Sum> h_out;
  Array<Sum> h_post;
};

ReferenceGradients backward_reference(const TensorView& grad, const Inputs& inputs);

}  // namespace tilewright::mhc
