#pragma once

#include "cuda/rows.h"
#include "ops/mx/encoding.h"

namespace tilewright::mx {

/// A block takes a square tile of the activations' gradient, over all of N.
inline constexpr int backward_tile = 128;
inline constexpr int backward_threads = 256;

struct BackwardArgs {
  const void* grad;
  int64_t grad_stride;  ///< In elements.
  const std::uint8_t* data;
  int64_t data_stride;
  const std::uint8_t* scale;
  int64_t scale_stride;
  MXFormat format;
  int64_t row_bytes;  ///< Of `data`.
  bool aligned;       ///< Whether its rows start at multiples of four bytes.
  cuda::Rows out;
  DType out_dtype;
  int64_t m;
  int64_t n;
  int64_t k;
  cuda::Divisor tiles_across;
};

cuda::Kernel<BackwardArgs> backward_kernel(DType grad_dtype);

/// A block takes a warp's width of columns, and this many rows at a time.
inline constexpr int bias_groups = 16;

struct BiasArgs {
  const void* grad;
  DType grad_dtype;
  int64_t grad_stride;
  void* out;
  DType out_dtype;
  int64_t m;
  int64_t n;
};

cuda::Kernel<BiasArgs> bias_backward_kernel();

}  // namespace tilewright::mx
