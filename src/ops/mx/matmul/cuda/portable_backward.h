// The tile and the arguments of the products' backward kernels, which serve both tiers.
#pragma once

#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// A block takes a square tile of the activations' gradient, over all of N.
inline constexpr int backward_tile = 128;
inline constexpr int backward_threads = 256;

struct BackwardArgs {
  const void* grad;
  int64_t grad_stride;  ///< In elements.
  WeightRows weights;
  GroupStrides strides;
  TensorScales tensor_scales;
  int64_t row_bytes;  ///< The bytes in a row of weights.
  bool aligned;       ///< Whether rows of weights start at multiples of four bytes.
  cuda::Rows out;
  DType out_dtype;
  int64_t m;
  const Band* bands;   ///< If null, all `m` rows meet one matrix.
  const int* sources;  ///< If given, row r takes row sources[r] of `grad`.
  cuda::Divisor tiles_across;
};

/// `scales_vary` says whether the rows of one matrix may differ in their tensor scales.
cuda::Kernel<BackwardArgs> backward_kernel(DType grad_dtype, MXFormat format, bool scales_vary);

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
