// An index, checked and lined up with the tensors that it groups.
#pragma once

#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

struct Grouping {
  const char* op;
  Shape shape;

  /// Tensors go to a back end with `batch_axes` axes, then the scattered one, then those of a row.
  Dims order;
  int batch_axes;

  /// [batch axes..., entries], or [entries] if all batches share it.
  TensorView index;
  bool is_indptr;
  std::optional<TensorView> plan;

  // For naming a bad entry: the caller's tensor, and the strides that turn a position in `index`
  // into a row-major one in that.
  TensorView given_index;
  Dims given_strides;

  int64_t lists() const { return index.rank() == 1 ? 1 : shape.batches; }
  int row_axes() const { return order.size() - batch_axes - 1; }
  const char* index_name() const { return is_indptr ? "indptr" : "index"; }

  /// Every valid entry of the index is less than this.
  int64_t limit() const { return is_indptr ? shape.length + 1 : shape.segments; }

  template <class Void>
  BasicTensorView<Void> arranged(const BasicTensorView<Void>& view) const {
    return permuted(view, order);
  }

  template <class Void>
  std::optional<BasicTensorView<Void>> arranged(
      const std::optional<BasicTensorView<Void>>& view) const {
    return view ? std::optional(arranged(*view)) : std::nullopt;
  }
};

inline const char* name_of(const ScatterIndex& index) {
  return index.is_indptr ? "indptr" : "index";
}

/// Checks an index against a tensor with a slice for each row, and returns the scattered axis.
int check_index(Checks& check, const ScatterIndex& given, const Argument& rows, int64_t dim);

/// The part of `check_index` that compares the shapes.
void check_index_fits(const Checks& check, const ScatterIndex& given, const Argument& rows,
                      int axis, int64_t dim);

/// Checks that `other` has the shape of `source` except along `axis`.
void check_other_length(const Checks& check, const Argument& other, const Argument& source,
                        int axis, int64_t dim);

/// Checks that an output shares no memory with the index.
void check_apart(const Checks& check, const Argument& out, const ScatterIndex& index);

/// Lines the index up with a tensor of `rows_shape`. The two must have passed `check_index`.
Grouping group(const char* op, const ScatterIndex& given, const Dims& rows_shape, int axis,
               int64_t segments);

/// Broadcasts `index` to `shape`, by torch_scatter's rules.
TensorView broadcast_index(const TensorView& index, const Dims& shape, int axis);

}  // namespace tilewright::scatter
