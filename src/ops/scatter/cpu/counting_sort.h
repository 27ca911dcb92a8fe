// The counting sort that groups rows by segment on the CPU, for an index and for a graph.
#pragma once

#include <algorithm>
#include <utility>

#include "core/plan.h"
#include "cpu/parallel.h"

namespace tilewright::scatter::on_cpu {

/// Each part needs a count for every segment, so the parts are limited to keep the counts no larger
/// than the index.
inline int64_t counting_parts(int64_t length, int64_t segments, int64_t workers) {
  return std::clamp<int64_t>(length / std::max<int64_t>(segments, 1), 1, workers);
}

/// A stable counting sort of one list. The list is cut into `parts`, each with its own counts, so
/// that workers can count and place the parts independently.
template <class T>
class CountingSort {
 public:
  CountingSort(const T* index, int64_t length, int64_t segments, int64_t parts, int64_t* cursors)
      : index_(index), split_(length, parts), segments_(segments), cursors_(cursors) {}

  void count(int64_t part) const {
    int64_t* counts = cursors_ + (part * segments_);
    std::fill_n(counts, segments_, 0);
    const Range share = split_.share(part);
    for (int64_t row = share.begin; row < share.end; ++row) ++counts[read<T>(index_ + row)];
  }

  /// Turns each count into the position of the first row that it counted.
  void accumulate(int64_t* offsets) const {
    int64_t position = 0;
    for (int64_t segment = 0; segment < segments_; ++segment) {
      offsets[segment] = position;
      for (int64_t part = 0; part < split_.workers; ++part) {
        position += std::exchange(cursors_[(part * segments_) + segment], position);
      }
    }
    offsets[segments_] = position;
  }

  /// Writes `entry_of(row)` at each row's sorted position.
  template <class Entry, class EntryOf>
  void place(int64_t part, Entry* sorted, EntryOf entry_of) const {
    int64_t* cursors = cursors_ + (part * segments_);
    const Range share = split_.share(part);
    for (int64_t row = share.begin; row < share.end; ++row) {
      const int64_t ahead = std::min(row + 24, share.end - 1);
      __builtin_prefetch(sorted + cursors[read<T>(index_ + ahead)], /*for writing*/ 1);
      sorted[cursors[read<T>(index_ + row)]++] = entry_of(row);
    }
  }

  /// Takes the three steps above, with a worker for each part.
  template <class Entry, class EntryOf>
  void run(int64_t* offsets, Entry* sorted, EntryOf entry_of) const {
    cpu::parallel_for(split_.workers, [&](int64_t part) { count(part); });
    accumulate(offsets);
    cpu::parallel_for(split_.workers, [&](int64_t part) { place(part, sorted, entry_of); });
  }

 private:
  const T* index_;
  Split split_;
  int64_t segments_;
  int64_t* cursors_;
};

}  // namespace tilewright::scatter::on_cpu
