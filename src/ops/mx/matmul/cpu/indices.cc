// Reads index tensors as int64, and checks the offsets of a grouped product.
#include "ops/mx/matmul/cpu/indices.h"

#include <algorithm>

#include "core/rows.h"

namespace tilewright::mx::on_cpu {

void read_indices(const TensorView& view, int64_t* out) {
  const Rows entries(view, view.rank());
  auto cursor = entries.from<std::byte>(0);
  with_index_type(view.dtype, [&]<class T>() {
    std::generate_n(out, element_count(view), [&] { return read<T>(cursor.next()); });
  });
}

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

}  // namespace tilewright::mx::on_cpu
