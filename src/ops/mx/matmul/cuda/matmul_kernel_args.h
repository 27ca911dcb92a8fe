// The arguments of the passes that both tiers share and of the portable matrix kernel, and how the
// host finds each kernel.
#pragma once

#include "cuda/rows.h"
#include "ops/mx/matmul/cuda/bands.h"
#include "ops/mx/matmul/cuda/tile_shapes.h"

namespace tilewright::mx::on_cuda {

/// Rows of bytes, one stride apart.
struct ByteRows {
  const std::uint8_t* first;
  int64_t stride;
};

struct WeightRows {
  ByteRows data;
  ByteRows scale;
  int64_t n;
  int64_t k;
};

/// Bytes from one group's weights to the next one's.
struct GroupStrides {
  int64_t data = 0;
  int64_t scale = 0;
};

/// A tensor scale, as a float for each row of each group. Strides count floats.
struct TensorScales {
  const float* data = nullptr;  ///< Null for a format that has none.
  int64_t stride = 0;
  int64_t group_stride = 0;

  constexpr float of(int64_t row, int64_t group = 0) const {
    return data[(group * group_stride) + (row * stride)];
  }
};

struct Bias {
  const void* data = nullptr;  ///< May be null.
  DType dtype = DType::float32;
  int64_t stride = 0;
  int64_t group_stride = 0;
};

/// A [tokens, n] matrix to write, and the bias to add to it.
struct Result {
  void* data;
  int64_t stride;
  DType dtype;
  bool has_pairs;  ///< Whether an even column and the next can be stored together.
  Bias bias;
};

struct PackArgs {
  cuda::Rows data;
  cuda::Rows scale;  ///< Unused for plain floats.
  int64_t first_row;
  int64_t k;
  int terms;
  int tokens;  ///< Token `row * terms + term` is one term of a row.
  int chunks;
  void* panels;
  const int* is_needed = nullptr;  ///< If it points to zero, the pass does nothing.

  /// If given, row r is packed from row `first_row + sources[r]`, or skipped for a negative entry.
  const int* sources = nullptr;
};

cuda::Kernel<PackArgs> pack_kernel(DType dtype);
cuda::Kernel<PackArgs> pack_kernel(MXFormat format);

/// Weights, and where their product with the activations goes.
struct Factor {
  WeightRows weights;
  GroupStrides strides;
  TensorScales tensor_scales;
  /// How many leading runs of each row can be loaded as vectors, with their scales.
  int aligned_runs;
  int aligned_blocks;  ///< The same for single blocks, which may need less alignment.
  Result result;
};

/// Each part of split-K writes `tokens` rows of the result, below the rows of the previous part.
/// The bias is added to the first term of the first part.
struct PortableArgs {
  Factor factors[2] = {};  ///< Both have the same shape.
  bool has_two_factors = false;
  const void* panels = nullptr;
  int panel_tokens = 0;
  int tokens = 0;
  int terms = 1;
  int chunks = 0;
  int split_k = 1;
  const Band* bands = nullptr;     ///< If null, all tokens meet one matrix.
  const int* sources = nullptr;    ///< If given, row r takes row sources[r] of the panels.
  TensorScales token_scales = {};  ///< The tensor scales of MX activations, which have one term.
};

cuda::Kernel<PortableArgs> portable_kernel(MXFormat format, int tile);

/// A product whose terms and split-K parts have yet to be added up.
struct Partial {
  float* sums;  ///< [parts, rows, terms, n]
  int64_t rows;
  int64_t n;
  int parts;
  int terms;
};

struct CombineArgs {
  Partial partial;
  cuda::Divisor n;
  Result result;
};

cuda::Kernel<CombineArgs> combine_kernel();

}  // namespace tilewright::mx::on_cuda
