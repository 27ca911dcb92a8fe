// The segments that a sparse index names, numbered anew from 0. Passes then run on *compact*
// tensors, which have slices for those segments alone, so that their cost follows the rows.
#pragma once

#include "cpu/call.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter::on_cpu {

/// Every tensor here has a slice for each segment, and is arranged by the grouping. Compact tensors
/// are dense scratch memory, so a pass has written them as soon as it returns.
class UsedSegments {
 public:
  /// Throws if an entry of the index is out of range.
  UsedSegments(cpu::Call& call, const Grouping& sparse);

  /// Groups the same rows by their new numbers. Its last segment is empty in every batch.
  const Grouping& grouping() const { return compact_; }

  /// An uninitialised compact tensor.
  MutableTensorView room_for(const TensorView& full) const;

  /// A compact copy of the used slices. A slice that stands for no segment has all its bits set, so
  /// that as an `arg` it names no row.
  MutableTensorView take(const TensorView& full) const;
  Optional take(const Optional& full) const { return full ? Optional(take(*full)) : std::nullopt; }

  /// Writes the used slices of `full`, and touches no others.
  void put_back(const TensorView& compact, const MutableTensorView& full) const;

  /// Writes all of `full`. The unused slices get the result of the empty segment, which must be one
  /// value throughout.
  void expand(const TensorView& compact, const MutableTensorView& full) const;

 private:
  template <bool takes>
  void move_slices(const TensorView& compact, const TensorView& full) const;

  cpu::Call& call_;
  Grouping compact_;
  int64_t* originals_;  ///< For each list, the old number of each new one, or -1 if it is unused.
};

}  // namespace tilewright::scatter::on_cpu
