// Launches mhc_post on tensors that are staged already. This is also mhc_post_pre's first step.
#pragma once

#include "cuda/call.h"
#include "ops/mhc/post/cuda/post_cuda_kernels.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc::on_cuda {

/// Returns the inputs without gaps along their last axis, or within a token's `h_res`.
PostInputs staged(Staging& call, const PostInputs& inputs);

PostArgs post_args(const PostInputs& inputs, const MutableTensorView& out);
void launch_post(const cuda::Call& call, const PostInputs& inputs, const MutableTensorView& out);

}  // namespace tilewright::mhc::on_cuda
