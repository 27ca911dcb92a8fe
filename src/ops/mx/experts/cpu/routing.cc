#include "ops/mx/experts/cpu/routing.h"

#include <numeric>

#include "core/rows.h"

namespace tilewright::mx {
namespace {

void read_indices(const TensorView& view, int64_t* out) {
  const Rows entries(view, view.rank());
  auto cursor = entries.from<std::byte>(0);
  with_index_type(view.dtype, [&]<class T>() {
    std::generate_n(out, element_count(view), [&] { return read<T>(cursor.next()); });
  });
}

}  // namespace

std::vector<int64_t> read_offsets(const char* op, const TensorView& offsets, int64_t rows) {
  std::vector<int64_t> values(static_cast<std::size_t>(offsets.shape[0]));
  read_indices(offsets, values.data());
  for (int64_t position = 0, low = 0; const int64_t value : values) {
    if (value < low || value > rows) {
      Checks(op).bad_index("offsets", {position}, value, {low, rows + 1});
    }
    low = value;
    ++position;
  }
  return values;
}

Routing::Routing(const char* op, cpu::Call& call, const TensorView& index,
                 const ExpertsShape& shape)
    : offsets(static_cast<std::size_t>(shape.held.size() + 1)),
      row_of_slot(call.scratch().take<int64_t>(shape.tokens, shape.slots)),
      slot_of_row(call.scratch().take<int64_t>(shape.tokens, shape.slots)),
      token_of_row(call.scratch().take<int64_t>(shape.tokens, shape.slots)) {
  // A counting sort. Until its last pass, `row_of_slot` holds the experts.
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

}  // namespace tilewright::mx
