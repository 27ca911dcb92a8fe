// The passes between and after the expert block's products.
//
// Each slot whose expert is held becomes a row of those products, among the other rows of its
// expert. Their order there varies from run to run, and no result depends on it.
#pragma once

#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// Those of one round's tokens, numbered from its first in row-major order.
struct Slots {
  Integers index;  ///< Of all rounds.
  int64_t first_token;
  int tokens;
  int per_token;
  Range held;
  int* row_of_slot;  ///< -1 if its expert is not held.
  int* token_of_row;

  constexpr int count() const { return tokens * per_token; }
  constexpr int64_t first() const { return first_token * per_token; }
};

struct FloatRows {
  cuda::Rows rows;
  DType dtype;
};

/// Activations as the matrix kernel takes them. A word holds two elements.
struct Panels {
  std::uint32_t* words;
  int64_t k;
  cuda::Divisor row_words;
  int rows;
  int terms;
};

/// A thread for each word of each slot.
struct ActivateArgs {
  Slots slots;
  Partial gate_and_up;  ///< Side by side.
  GatedActivation activation;
  Panels hidden;
};

cuda::Kernel<ActivateArgs> activate_kernel();

/// A thread for each element of `out`.
struct MixArgs {
  Slots slots;
  Partial results;
  cuda::Divisor width;
  const void* weight;  ///< Dense.
  DType weight_dtype;
  FloatRows out;
};

cuda::Kernel<MixArgs> mix_kernel();

inline constexpr int differentiate_threads = 256;

/// A block for each slot. Either output may be null.
struct DifferentiateArgs {
  Slots slots;
  Partial gate_and_up;
  GatedActivation activation;
  const float* back;  ///< [rows, I]: the gradient of `hidden`, before the slot's weight.

  void* gradients;  ///< Of `gate_and_up`.
  DType gradients_dtype;

  FloatRows grad;
  int64_t width;
  Bias down_bias;
  void* out_weight;  ///< Dense.
  DType out_weight_dtype;
};

cuda::Kernel<DifferentiateArgs> differentiate_kernel();

}  // namespace tilewright::mx::on_cuda
