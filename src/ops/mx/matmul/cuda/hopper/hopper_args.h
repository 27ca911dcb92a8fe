// The arguments of the Hopper tier's kernels, and how the host finds each kernel.
#pragma once

#include "cuda/tensor_map.h"
#include "ops/mx/matmul/cuda/hopper/hopper_tiles.h"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// What the folded route divides out of each row, and the epilogue multiplies back in.
struct FoldScales {
  std::uint8_t* of_weights;  ///< Each row's largest scale byte.
  float* of_tokens;          ///< The value of each token's largest scale, padded to a whole tile.
};

struct FoldArgs {
  WeightRows weights;
  ByteRows data;
  ByteRows scale;
  void* panels;
  FoldScales fold_scales;
  int* needs_exact;  ///< Zero at first. It is set if the operands do not fit FP8.
  int tokens;
  int chunks;
};

cuda::Kernel<FoldArgs> fold_kernel();

/// A matrix of weights for each group.
struct HopperWeights {
  cuda::TensorMap codes;  ///< As [group][row][byte].
  const std::uint8_t* scales;
  int64_t scale_group_stride;
  int scale_stride;
  TensorScales tensor_scales;
  Bias bias;
};

/// A *gated* product multiplies by an expert's gate and up matrices at once. The first half of a
/// tile's rows are the gate's, and the second half are the same rows of up. Its result is their
/// activation, rounded to bfloat16 and packed as the tokens of the next product.
struct HopperArgs {
  HopperWeights weights[2];  ///< Gate and up, or else the same weights twice.
  cuda::TensorMap activations;
  Result result;  ///< A gated product uses only its address. The bias comes with the weights.
  FoldScales fold_scales = {};
  const Band* bands;  ///< If null, all tokens meet the first group's weights.
  bool is_gated;
  GatedActivation activation = {};
  bool reads_weights_once;
  int tokens;
  int terms;  ///< The bias is added to the first term of each row.
  int n;
  int blocks;  ///< How many scale blocks lie along K.
  int row_tiles;
  int token_tiles;  ///< With `bands`, the length of that list.
  int stages;
  int box_tokens;  ///< The tokens in one load. A box of fewer than a tile's holds one panel.
  int split_k;     ///< The blocks of a cluster share a tile and divide K.
};

cuda::Kernel<HopperArgs> hopper_kernel(int tile);

/// A folded tile's kernel also holds the code of its exact twin, since only the GPU learns which of
/// the two must run.
struct FoldedArgs : HopperArgs {
  HopperArgs exact;
  const int* needs_exact;
};

cuda::Kernel<FoldedArgs> folded_kernel(int tile);

}  // namespace tilewright::mx::on_cuda
