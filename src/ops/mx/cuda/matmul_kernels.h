#pragma once

#include "cuda/rows.h"
#include "cuda/tensor_map.h"
#include "ops/mx/cuda/tiles.h"

namespace tilewright::mx {

/// Rows of bytes, one stride apart.
struct ByteRows {
  const std::uint8_t* first;
  int64_t stride;
};

struct Weights {
  ByteRows data;
  ByteRows scale;
  int64_t n;
  int64_t k;
};

/// A [tokens, n] matrix to write, and the bias to add to it.
struct Result {
  void* data;
  int64_t stride;
  DType dtype;
  bool has_pairs;  ///< Two neighbours from an even column can be stored at once.

  const void* bias;  ///< May be null.
  int64_t bias_stride;
  DType bias_dtype;
};

struct PrepareArgs {
  cuda::Rows data;
  cuda::Rows scale;  ///< Unused for plain floats.
  int64_t first_row;
  int64_t k;
  int rows;
  int tokens;  ///< Token `term * rows + row` is one term of a row.
  int chunks;
  void* slabs;
};

cuda::Kernel<PrepareArgs> prepare_kernel(DType dtype);
cuda::Kernel<PrepareArgs> prepare_kernel(MXFormat format);

/// Each part of a split K writes `tokens` rows of the result, below those of the part before.
struct PortableArgs {
  Weights weights;
  int aligned_blocks;  ///< The first so many of each row can be loaded as vectors.
  const void* slabs;
  Result result;
  int tokens;
  int chunks;
  int split;
};

cuda::Kernel<PortableArgs> portable_kernel(MXFormat format, int tile);

struct CombineArgs {
  const float* partial;  ///< [parts, terms, rows, n]
  Result result;
  int64_t rows;
  cuda::Divisor n;
  int parts;
  int terms;
};

cuda::Kernel<CombineArgs> combine_kernel();

// The Hopper tier.

/// What the folded route divides out of each row, and the epilogue multiplies back in.
struct RowScales {
  std::uint8_t* of_weights;  ///< The largest scale byte.
  float* of_tokens;          ///< Its value; readable up to a whole tile.
};

struct FoldArgs {
  Weights weights;
  ByteRows data;
  ByteRows scale;
  void* slabs;
  RowScales row_scales;
  int tokens;
  int chunks;
};

cuda::Kernel<FoldArgs> fold_kernel();

struct HopperArgs {
  cuda::TensorMap weights;
  cuda::TensorMap activations;
  const std::uint8_t* scales;
  Result result;
  RowScales row_scales;
  int scale_stride;
  int tokens;
  int n;
  int blocks;  ///< Along K.
  int row_tiles;
  int token_tiles;
  int stages;
  int box_tokens;  ///< In one load: a tile's, or all if there are fewer.
  int split;       ///< The blocks of a cluster share a tile and divide K.
};

cuda::Kernel<HopperArgs> hopper_kernel(int tile);

}  // namespace tilewright::mx
