#pragma once

#include <array>

#include "ops/mx/cpu/convert_kernels.h"

namespace tilewright::mx {

/// Some rows of b, over some of K from the start of a block.
struct Weights {
  const std::uint8_t* data;
  int64_t data_stride;
  const std::uint8_t* scale;
  int64_t scale_stride;
  int64_t rows;
  int64_t depth;
};

/// A float32, or two bfloat16.
using Word = std::uint32_t;

/// The products for one format of weights and one kind of word. Decoding is cheapest if it may
/// shuffle a block, so the activations are packed in the same order beforehand.
struct Multiplier {
  MXFormat format;
  int64_t block_words;
  std::array<std::uint8_t, block_size> order;  ///< Which element of a block each slot holds.

  /// Adds to sums[weight row][token], with `sums_stride` floats for each weight row.
  using Kernel = void (*)(const Weights& weights, const Word* a, int64_t a_stride, int64_t tokens,
                          float* sums, int64_t sums_stride);

  /// `a` is [token][word], with `a_stride` words a token.
  Kernel few_rows;

  /// `a` is [panel][word][token], with `a_stride` words a panel. `sums` has whole granules.
  Kernel blocked;
};

struct PlainRow {
  DType dtype;
  const void* values;
  int64_t length;
};

struct MatmulKernels {
  int64_t panel_tokens;

  /// `a_fits_bfloat16` allows the instruction set to multiply in it, which is then exact.
  const Multiplier& (*multiplier)(MXFormat weights, bool a_fits_bfloat16);

  void (*widen)(const PlainRow& in, float* out);

  /// Writes a row of the result from every `stride`-th of `sums`. `bias` may be null.
  void (*store)(const FloatRow& out, const float* sums, int64_t stride, const float* bias);
};

}  // namespace tilewright::mx
