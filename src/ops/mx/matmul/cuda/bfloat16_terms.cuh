// Splits floats into bfloat16 terms, and adds the terms' products up again.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// Returns the leading eight significant bits of `rest` as a bfloat16, and subtracts them from it.
/// If the value is not finite, only its first term means anything.
__device__ inline std::uint32_t take_term(float& rest) {
  const std::uint32_t bits = isnan(rest) ? 0x7fc00000U : __float_as_uint(rest) & 0xffff0000U;
  rest -= __uint_as_float(bits);
  return bits >> 16;
}

/// Returns token / terms. A real division would take many more instructions and registers.
__device__ inline int row_of_token(unsigned token, int terms) {
  return static_cast<int>(terms == 3 ? token / 3 : token >> (terms - 1));
}

/// Bit i says whether `token` + i is the first term of its row, for i up to 61.
__device__ inline std::uint64_t first_terms_from(int token, int terms) {
  const std::uint64_t all = terms == 1   ? ~std::uint64_t{0}
                            : terms == 2 ? 0x5555555555555555
                                         : 0x9249249249249249;
  return all >> (token - (row_of_token(token, terms) * terms));
}

struct Cell {
  int64_t row;  ///< If negative, the sum is zero.
  int64_t col;
};

/// Adds up the terms and the split-K parts of each cell. It takes several cells at once, so that
/// their loads are in flight together.
template <int count>
__device__ void add_up(float (&sums)[count], const Partial& partial, const Cell (&cells)[count]) {
  const int64_t row_floats = partial.terms * partial.n;
  int64_t places[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    places[i] = (cells[i].row * row_floats) + cells[i].col;
    sums[i] = 0;
  }
#pragma unroll 1
  for (int term = 0; term < partial.terms; ++term) {
    float of_term[count] = {};
    const float* part = partial.sums + (term * partial.n);
#pragma unroll(count > 1 ? 2 : 4)
    for (int p = 0; p < partial.parts; ++p, part += partial.rows * row_floats) {
#pragma unroll
      for (int i = 0; i < count; ++i) of_term[i] += cells[i].row >= 0 ? part[places[i]] : 0.0F;
    }

    // Later terms are often zero, and zero times an infinite weight is NaN, so a sum that is
    // already infinite skips them.
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] += isfinite(sums[i]) ? of_term[i] : 0.0F;
  }
}

}  // namespace tilewright::mx::on_cuda
