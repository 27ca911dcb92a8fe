// One call's index on the CPU, in whichever form a pass needs.
#pragma once

#include "ops/scatter/cpu/index_sort.h"
#include "ops/scatter/grouping.h"

namespace tilewright::scatter::on_cpu {

/// Returns a dense view of an index with one axis. Throws if an entry is outside [0, limit).
TensorView checked_entries(cpu::Call& call, const char* op, const char* name,
                           const TensorView& index, int64_t limit);

class Groups {
 public:
  /// Throws if an entry is out of range.
  Groups(cpu::Call& call, const Grouping& grouping);

  /// Whether the index is already sorted, so that no entry is less than the one before.
  bool is_sorted() const { return facts_.sorted; }

  const SortedIndex& sorted();

  /// A dense tensor with each row's segment, or -1 for a row that an indptr leaves out.
  TensorView segments();

 private:
  void adopt_indptr();

  cpu::Call& call_;
  const Grouping& grouping_;
  TensorView index_;
  IndexFacts facts_;
  std::optional<SortedIndex> sorted_;
};

}  // namespace tilewright::scatter::on_cpu
