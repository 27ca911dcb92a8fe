// The passes between and after the expert block's products.
//
// A *slot* is one of the experts that a token is routed to. Each slot whose expert the caller holds
// becomes a row of the products, next to the other rows of that expert. The order of an expert's
// rows varies from run to run, but no result depends on it.
#pragma once

#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// The slots of one round's tokens, numbered in row-major order from the round's first.
struct Slots {
  Integers index;  ///< The expert of every slot, in all rounds.
  int64_t first_token;
  int tokens;
  int per_token;
  Range held;
  int* row_of_slot;   ///< -1 if its expert is not held.
  int* token_of_row;  ///< -1 past the last row that a slot takes.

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

/// The kernel has a thread for each word of each slot.
struct ActivateArgs {
  Slots slots;
  Partial gate_and_up;  ///< A row holds the gate's sums, and then up's.
  GatedActivation activation;
  Panels hidden;
};

cuda::Kernel<ActivateArgs> activate_kernel();

/// The kernel has a thread for each element of `out`.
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

/// The kernel has a block for each slot. `gradients` and `out_weight` may each be null.
struct DifferentiateArgs {
  Slots slots;
  Partial gate_and_up;
  GatedActivation activation;
  const float* back;  ///< [rows, I]: the gradient of `hidden`, before the slot's weight.

  void* gradients;  ///< Receives the gradients of `gate_and_up`.
  DType gradients_dtype;

  FloatRows grad;
  int64_t width;
  Bias down_bias;
  void* out_weight;  ///< Dense.
  DType out_weight_dtype;
};

cuda::Kernel<DifferentiateArgs> differentiate_kernel();

}  // namespace tilewright::mx::on_cuda
