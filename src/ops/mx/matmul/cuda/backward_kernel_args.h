// The arguments of the kernels of the products' backward passes, which serve both tiers.
#pragma once

#include "ops/mx/matmul/cuda/backward_tiles.h"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// The bands of one round.
struct BandRound {
  const Band* listed;  ///< If null, all `rows` rows meet one matrix.
  int64_t first;       ///< The number of the round's first band.
  int64_t rows;
  int tile_tokens;

  TILEWRIGHT_ANYWHERE Band operator[](int64_t i) const {
    if (listed != nullptr) return listed[first + i];
    const Range tokens = nth_part(first + i, tile_tokens, rows);
    return {tokens.begin, static_cast<int>(tokens.size()), 0};
  }
};

/// The incoming gradient, or its terms in scratch memory.
struct GradRows {
  const void* data;
  int64_t stride;                ///< In elements.
  const int* sources = nullptr;  ///< If given, token t takes row sources[t].

  TILEWRIGHT_ANYWHERE int64_t offset_of(int64_t token) const {
    return (sources != nullptr ? sources[token] : token) * stride;
  }
};

/// For the pass that writes the gradient as bfloat16 [term][slot][padded N].
struct SplitTermsArgs {
  BandRound bands;
  GradRows grad;
  DType grad_dtype;
  int64_t n;
  TensorScales tensor_scales;  ///< If given, they multiply the gradient first.
  void* out;
  int terms;
  int64_t term_stride;
  cuda::Divisor blocks_across;
};

cuda::Kernel<SplitTermsArgs> split_terms_kernel();

/// The rows of `grad` start at multiples of 16 bytes, and those of `out` at whole `result_unit`s.
/// Strides count elements.
struct BackwardArgs {
  BandRound bands;
  GradRows grad;  ///< In bfloat16, and a whole number of `grad_unit`s wide.
  bool grad_in_slots;
  int terms;
  int64_t term_stride;

  WeightRows weights;
  GroupStrides strides;
  TensorScales tensor_scales;  ///< If given, one for each matrix, which multiplies the sums.
  bool has_aligned_weights;    ///< Whether every row starts at a multiple of 16 bytes.

  void* out;
  DType out_dtype;
  bool out_in_slots;
  int64_t out_stride;
  int64_t part_stride;

  int parts;
  int part_stages;
  cuda::Divisor tiles_across;
};

cuda::Kernel<BackwardArgs> backward_kernel(MXFormat format, int tile_tokens);

/// For the pass that adds up float32 [part][slot][padded K], in order.
struct AddPartsArgs {
  BandRound bands;
  const float* sums;
  int parts;
  int64_t part_stride;
  int64_t k;
  cuda::Rows out;
  DType out_dtype;
  cuda::Divisor blocks_across;
};

cuda::Kernel<AddPartsArgs> add_parts_kernel();

/// A block sums 32 columns of one group, and takes this many rows at a time.
inline constexpr int bias_groups = 16;

struct BiasArgs {
  const void* grad;
  DType grad_dtype;
  int64_t grad_stride;
  Integers offsets;  ///< Without them, there is one group.
  cuda::Rows out;
  DType out_dtype;
  int64_t m;
  int64_t n;
  cuda::Divisor blocks_across;
};

cuda::Kernel<BiasArgs> bias_backward_kernel();

}  // namespace tilewright::mx::on_cuda
