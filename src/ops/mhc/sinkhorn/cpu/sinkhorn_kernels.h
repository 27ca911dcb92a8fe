// Sinkhorn's iterations on a block of tokens, with a token in each lane.
#pragma once

#include "core/rows.h"
#include "ops/mhc/sinkhorn/sinkhorn.h"

namespace tilewright::mhc::on_cpu {

/// One value for each token of a block.
struct alignas(64) PerToken {
  float of[max_block];
};

/// A few values for each token, in a tensor that may be absent.
template <class Void>
struct BasicTable {
  BasicTable(const BasicTensorView<Void>& view, int token_axes, int64_t values)
      : dtype(view.dtype), rows(view, token_axes), count(values), present(view.data != nullptr) {}

  DType dtype;
  BasicRows<Void> rows;
  int64_t count;
  bool present;
};

using Table = BasicTable<const void>;
using MutableTable = BasicTable<void>;

struct SinkhornBlock {
  int64_t tokens;
  int64_t streams;
  MhcOptions options;

  /// Floats that a backward pass needs for its `divisors`.
  int64_t divisor_count() const { return ((2 * options.iters) - 1) * streams * max_block; }
};

struct SinkhornKernels {
  /// An absent table reads as zeros, and so do the spare lanes.
  void (*read)(const Table& table, Range tokens, PerToken* values);
  void (*write)(const MutableTable& table, Range tokens, const PerToken* values);

  /// Turns logits into their matrix.
  void (*sinkhorn)(const SinkhornBlock& block, PerToken* values);

  /// Turns the matrix's gradient into that of the logits.
  void (*sinkhorn_backward)(const SinkhornBlock& block, const PerToken* logits, PerToken* grad,
                            float* divisors);
};

}  // namespace tilewright::mhc::on_cpu
