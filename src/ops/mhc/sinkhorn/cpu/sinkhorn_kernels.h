// The interface of the CPU's Sinkhorn kernels. They iterate on a *block* of tokens side by side,
// with one token in each vector lane.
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

  /// The number of floats that `sinkhorn_backward` needs for its `divisors`.
  int64_t divisor_count() const { return ((2 * options.iters) - 1) * streams * max_block; }
};

struct SinkhornKernels {
  /// Transposes the tokens' rows into lanes. An absent table reads as zeros, as do spare lanes.
  void (*read)(const Table& table, Range tokens, PerToken* values);
  void (*write)(const MutableTable& table, Range tokens, const PerToken* values);

  /// Replaces each token's logits with its normalised matrix.
  void (*sinkhorn)(const SinkhornBlock& block, PerToken* values);

  /// Replaces `grad`, the gradient of the matrix, with the gradient of the logits.
  void (*sinkhorn_backward)(const SinkhornBlock& block, const PerToken* logits, PerToken* grad,
                            float* divisors);
};

}  // namespace tilewright::mhc::on_cpu
