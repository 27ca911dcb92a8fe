// Copies between any two layouts. The tensors are viewed as batches of matrices and copied a tile
// at a time, so that even a transposition uses whole cache lines.
#include "cpu/copy.h"

#include <cstdlib>
#include <utility>

#include "core/dtypes.h"
#include "core/plan.h"
#include "core/row_plan.h"
#include "core/rows.h"
#include "cpu/sharing.h"

namespace tilewright::cpu {
namespace {

/// Orders the axes that are longer than 1. The axis along which `to` has its smallest stride comes
/// last. Of the others, the one along which `from` has its smallest stride comes just before it, so
/// that a tile over those two axes uses whole cache lines on both sides.
Dims copy_order(const TensorView& from, const TensorView& to) {
  Dims order;
  for (const int64_t axis : axes_by_stride(to.strides)) {
    if (to.shape[static_cast<int>(axis)] > 1) order.push_back(axis);
  }
  const auto step = [&](int rank) { return std::abs(from.strides[static_cast<int>(order[rank])]); };
  for (int rank = 0; rank + 2 < order.size(); ++rank) {
    if (step(rank) != 0 && step(rank) < step(rank + 1)) std::swap(order[rank], order[rank + 1]);
  }
  return order;
}

template <class Void>
BasicTensorView<Void> as_matrices(BasicTensorView<Void> view) {
  while (view.rank() < 2) {
    view.shape = joined({1}, view.shape);
    view.strides = joined({0}, view.strides);
  }
  return view;
}

struct Steps {
  int64_t row;
  int64_t col;
};

template <class T>
void copy_tile(const T* from, Steps read_steps, T* to, Steps write_steps, Tile tile) {
  if (tile.cols.size() < 8) {  // Such rows are too short for an inner loop, so walk the columns.
    std::swap(tile.rows, tile.cols);
    std::swap(read_steps.row, read_steps.col);
    std::swap(write_steps.row, write_steps.col);
  }
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    const T* source = from + (row * read_steps.row) + (tile.cols.begin * read_steps.col);
    T* target = to + (row * write_steps.row) + (tile.cols.begin * write_steps.col);
    if (read_steps.col == 1 && write_steps.col == 1) {
      std::memcpy(static_cast<void*>(target), static_cast<const void*>(source),
                  static_cast<std::size_t>(tile.cols.size()) * sizeof(T));
      continue;
    }
    const int64_t count = tile.cols.size();
    if (read_steps.col == 0 && write_steps.col == 1) {  // The compiler vectorises this fill.
      const T value = read<T>(source);
      for (int64_t col = 0; col < count; ++col) write(target + col, value);
      continue;
    }
#pragma GCC unroll 4
    for (int64_t col = 0; col < count; ++col) {
      write(target + (col * write_steps.col), read<T>(source + (col * read_steps.col)));
    }
  }
}

}  // namespace

void copy_strided(const TensorView& from, const MutableTensorView& to, int64_t workers) {
  if (element_count(to) == 0) return;
  const Dims order = copy_order(from, to);
  const TensorView source = as_matrices(permuted(from, order));
  const MutableTensorView target = as_matrices(permuted(to, order));
  const int outer = target.rank() - 2;
  const int64_t rows = target.shape[outer];
  const int64_t cols = target.shape[outer + 1];
  const Steps read_steps{source.strides[outer], source.strides[outer + 1]};
  const Steps write_steps{target.strides[outer], target.strides[outer + 1]};

  constexpr int64_t tile_elements = 4096;
  const bool transposes = rows > 1 && std::abs(read_steps.col) > std::abs(read_steps.row);
  const int64_t tile_cols = std::min(cols, transposes ? 64 : tile_elements);
  const int64_t tile_rows = tile_elements / tile_cols;
  const int64_t across = ceil_div(cols, tile_cols);
  const int64_t per_matrix = ceil_div(rows, tile_rows) * across;
  const Split split(product(slice(target.shape, 0, outer)) * per_matrix, workers);

  const Rows sources(source, outer);
  const MutableRows targets(target, outer);
  with_bits_type(to.dtype, [&]<class T>() {
    for_each_unit(split, [&](int64_t, int64_t unit) {
      const int64_t matrix = unit / per_matrix;
      const int64_t tile = unit % per_matrix;
      copy_tile(
          sources.at<T>(matrix), read_steps, targets.at<T>(matrix), write_steps,
          {nth_part(tile / across, tile_rows, rows), nth_part(tile % across, tile_cols, cols)});
    });
  });
}

}  // namespace tilewright::cpu
