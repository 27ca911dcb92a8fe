// Computes logits and gates from a token's projection m on a GPU. The forward and backward kernels
// share this code, because the backward pass works from the saved m and must get the same logits.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mhc/pre/cuda/mixing_parameters.h"

namespace tilewright::mhc::on_cuda {

__device__ inline float scale_of(const Mixing& mixing, int mix) {
  return mixing.scale[mix < mixing.streams ? 0 : mix < 2 * mixing.streams ? 1 : 2];
}

__device__ inline float logit_of(const Mixing& mixing, const float* m, int mix) {
  return fmaf(scale_of(mixing, mix), m[mix], mixing.bias[mix]);
}

__device__ inline float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

__device__ inline float h_pre_of(const Mixing& mixing, const float* m, int stream) {
  return sigmoid(logit_of(mixing, m, stream)) + mixing.options.eps;
}

}  // namespace tilewright::mhc::on_cuda
