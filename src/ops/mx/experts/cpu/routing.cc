// Checks the experts' indices, and sorts the slots by expert.
#include "ops/mx/experts/cpu/routing.h"

#include <numeric>

#include "ops/mx/matmul/cpu/indices.h"

namespace tilewright::mx::on_cpu {

Routing::Routing(const char* op, cpu::Call& call, const TensorView& index,
                 const ExpertsShape& shape)
    : offsets(static_cast<std::size_t>(shape.held.size() + 1)),
      row_of_slot(call.scratch().take<int64_t>(shape.tokens, shape.slots)),
      slot_of_row(call.scratch().take<int64_t>(shape.tokens, shape.slots)),
      token_of_row(call.scratch().take<int64_t>(shape.tokens, shape.slots)) {
  // This is a counting sort. Until its last pass, `row_of_slot` holds each slot's expert.
  const int64_t slots = shape.tokens * shape.slots;
  read_indices(index, row_of_slot);
  int64_t* ends = offsets.data();
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t expert = row_of_slot[slot];
    if (expert < 0 || expert >= shape.total_experts) {
      Checks(op).bad_index("index", unravel(slot, index.shape), expert, {0, shape.total_experts});
    }
    const bool held = expert >= shape.held.begin && expert < shape.held.end;
    row_of_slot[slot] = held ? expert - shape.held.begin : elsewhere;
    if (held) ++ends[row_of_slot[slot]];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int64_t slot = slots - 1; slot >= 0; --slot) {
    if (row_of_slot[slot] == elsewhere) continue;
    const int64_t row = row_of_slot[slot] = --ends[row_of_slot[slot]];
    slot_of_row[row] = slot;
    token_of_row[row] = slot / shape.slots;
  }
}

}  // namespace tilewright::mx::on_cpu
