// The passes for many batches of a few elements each, as along a short last axis. The general
// kernels are called for each batch or segment, which would cost far more than its arithmetic. Here
// a *block* of batches is treated as one, and its rows go to their segments in order, with no sort.
#pragma once

#include "ops/scatter/cpu/index_groups.h"
#include "ops/scatter/cpu/pass_kernels.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter::on_cpu {

/// Whether these passes are the quicker. Only the shape counts, because they group sums
/// differently.
bool has_short_batches(const Shape& shape);

/// Each pass does what `Engine`'s does, and stages every tensor that is not wholly dense.
class ShortBatches {
 public:
  ShortBatches(cpu::Call& call, const Grouping& grouping, Groups& groups);

  void fold(const Fold& fold, const MutableTensorView& out) const;
  void map(const Terms& given, const MutableTensorView& out) const;
  void spread(const TensorView& segments, const MutableTensorView& out) const;
  void place(const TensorView& values, const TensorView& arg, const MutableTensorView& out) const;

 private:
  struct RowTile;

  /// All the slices of a tensor, with one batch's after another's.
  Columns slices(const Optional& view) const;
  Columns output_slices(const MutableTensorView& view) const;
  TermColumns slices(const Terms& terms) const;

  /// Calls `visit(worker, batches)` for each block, in parallel.
  template <class Visit>
  void for_each_block(const Visit& visit) const;

  /// Calls `visit(tile)` for the rows of a block, in order.
  template <class Visit>
  void for_each_tile(Range batches, const Visit& visit) const;

  cpu::Call& call_;
  const PassKernels& kernels_;
  Shape shape_;
  TensorView index_;
  bool shares_index_;
  int64_t block_batches_;
  Split blocks_;

  /// For each row of a block, the first segment of its batch, plus its own if the index is shared.
  int64_t* numbers_;
};

}  // namespace tilewright::scatter::on_cpu
