// What scatter operators learn from an index before they touch any values.
#pragma once

#include "cpu/call.h"
#include "ops/scatter/cpu/index_kernels.h"

namespace tilewright::scatter::on_cpu {

/// Finds the range and the order of `index`, which must be dense.
IndexFacts survey_index(const cpu::Call& call, const TensorView& index);

/// The rows of each segment, in increasing order. A *list* is the index of one batch, and the
/// arrays hold the lists one after another.
struct SortedIndex {
  const int64_t* offsets;  ///< Segment s is positions offsets[s] .. offsets[s + 1] - 1.
  const int64_t* rows;     ///< The row at each position; null if each row is at its own position.
  int64_t length;
  int64_t segments;
  int64_t lists;  ///< 1 if all batches share one list.

  SortedIndex of_batch(int64_t batch) const {
    const int64_t list = lists == 1 ? 0 : batch;
    return {offsets + (list * (segments + 1)), rows != nullptr ? rows + (list * length) : nullptr,
            length, segments, 1};
  }
};

/// `index` must be dense, of shape [lists..., length], with entries in [0, segments).
SortedIndex sort_index(cpu::Call& call, const TensorView& index, const IndexFacts& facts,
                       int64_t segments);

}  // namespace tilewright::scatter::on_cpu
