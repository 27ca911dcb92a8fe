// mhc_pre_backward, between the public function and the back ends.
//
// With f the factor that normalised m, and dL the gradients of the logits, a token has
//
//     dm    = scale * dL
//     dx[j] = grad.x[j] + h_pre[j] * grad.h_in + f * (dm * weight)[j] - (f * x[j]) * pull
//     pull  = f * dot(dm, m) / (n * D)
//
// and adds outer(f * dm, flat(x)) to the weight's gradient, dL to the bias's, and dL * m to the
// scales'.
#pragma once

#include "ops/back_ends.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc {

inline constexpr const char* pre_backward_name = "mhc_pre_backward";

struct PreBackwardInputs {
  MhcIncomingGradients grad;
  PreInputs forward;
  TensorView projection;
};

void check_inputs(Checks& check, const PreBackwardInputs& inputs);

/// The tensors as kernels need them: each stream is contiguous, and so are a token's coefficients
/// and each row of the weight. Absent tensors have null data.
struct StagedPreBackward {
  StagedPreBackward(Staging& call, const PreBackwardInputs& inputs, const MhcPreGradients& out);

  TensorView grad_x;
  TensorView grad_h_in;
  TensorView grad_h_pre;
  TensorView grad_h_post;
  TensorView grad_h_res;
  TensorView x;
  MhcParameters parameters;
  TensorView projection;
  MutableTensorView out_x;  ///< It may be exactly `grad_x`.
  MutableTensorView out_weight;
  MutableTensorView out_scale;  ///< If a model's head has three scales, the last two get 0.
  MutableTensorView out_bias;
};

// With no tokens, the parameters' gradients must still be set to 0.
void run_backward(cpu::Call& call, const PreBackwardInputs& inputs, const MhcPreGradients& out);
void run_backward(cuda::Call& call, const PreBackwardInputs& inputs, const MhcPreGradients& out);

struct PreGradients {
  Array<Sum> x;
  Array<Sum> weight;
  Array<Sum> scale;
  Array<Sum> bias;
};

PreGradients backward_reference(const PreBackwardInputs& inputs);

}  // namespace tilewright::mhc
