#pragma once

#include "ops/mx/convert/cpu/convert_kernels.h"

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

/// A float32, two bfloat16 or four bytes.
using Word = std::uint32_t;

/// One path of the plan, for one format of weights and one kind of word.
struct PathKernels {
  int64_t step;        ///< K is padded to a multiple of this.
  int64_t step_words;  ///< What a token's step is packed into.

  /// Packs the steps that hold `count` activations, into words that lie `stride` apart. Decoding is
  /// cheapest if it may shuffle a step, so this does the same.
  void (*pack)(const float* values, int64_t count, Word* words, int64_t stride);

  /// Adds to sums[weight row][token], with `sums_stride` floats for each weight row.
  void (*multiply)(const Weights& weights, const Word* a, int64_t a_stride, int64_t tokens,
                   float* sums, int64_t sums_stride);
};

struct Multiplier {
  MXFormat format;
  bool takes_bfloat16;

  /// `a` is [token][word], with `a_stride` words a token.
  PathKernels few_rows;

  /// `a` is [panel][word][token], with `a_stride` words a panel. `sums` has whole granules.
  PathKernels blocked;
};

struct PlainRow {
  DType dtype;
  const void* values;
  int64_t length;
};

struct MatmulKernels {
  int64_t panel_tokens;

  /// `a_fits_bfloat16` allows the instruction set to multiply in it, which is then exact.
  const Multiplier& (*multiplier)(MXFormat weights, bool a_fits_bfloat16, Precision precision);

  void (*widen)(const PlainRow& in, float* out);

  /// Writes a row of the result from every `stride`-th of `sums`. `bias` may be null.
  void (*store)(const FloatRow& out, const float* sums, int64_t stride, const float* bias);
};

}  // namespace tilewright::mx
