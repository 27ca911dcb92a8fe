// A tensor as a numbered list of rows, whatever the strides of its leading axes. A *run* is a
// sequence of rows that lie one constant stride apart.
#pragma once

#include "core/layout.h"

namespace tilewright {

/// Byte offsets of the positions of some axes, numbered in row-major order.
class RowOffsets {
 public:
  RowOffsets() = default;

  /// Numbers the positions of the first `axes` axes of `view`.
  RowOffsets(const TensorView& view, int axes);

  int64_t operator[](int64_t row) const { return is_linear() ? row * stride_ : nested(row); }

  /// Whether one stride leads from every row to the next.
  bool is_linear() const { return outer_shape_.size() == 0; }

  /// Bytes from a row to the next, within a run.
  int64_t stride() const { return stride_; }

  /// How many rows, from this one on, lie one stride apart.
  int64_t run_from(int64_t row) const { return is_linear() ? run_ - row : run_ - (row % run_); }

 private:
  int64_t nested(int64_t row) const;

  int64_t run_ = 1;
  int64_t stride_ = 0;
  Dims outer_shape_;
  Dims outer_strides_;
};

template <class Void>
class BasicRows {
 public:
  template <class T>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const T*, T*>;

  /// Walks consecutive rows. It is cheaper than `at`, because it divides only where a run ends.
  template <class T>
  class Cursor {
   public:
    Cursor(const BasicRows& rows, int64_t row)
        : rows_(rows), row_(row), run_end_(row), stride_(rows.offsets_.stride()) {}

    /// Returns the current row, and advances to the next.
    Pointer<T> next() {
      if (row_ == run_end_) {
        address_ = rows_.template at<std::byte>(row_);
        run_end_ += rows_.offsets_.run_from(row_);
      } else {
        address_ = advanced(address_, stride_);
      }
      ++row_;
      return static_cast<Pointer<T>>(address_);
    }

   private:
    const BasicRows& rows_;
    int64_t row_;
    int64_t run_end_;
    int64_t stride_;
    Void* address_ = nullptr;
  };

  BasicRows() = default;

  /// The first `axes` axes number the rows.
  BasicRows(const BasicTensorView<Void>& view, int axes) : base_(view.data), offsets_(view, axes) {}

  template <class T>
  Pointer<T> at(int64_t row) const {
    return static_cast<Pointer<T>>(advanced(base_, offsets_[row]));
  }

  template <class T>
  Cursor<T> from(int64_t row) const {
    return {*this, row};
  }

  const RowOffsets& offsets() const { return offsets_; }

 private:
  Void* base_ = nullptr;
  RowOffsets offsets_;
};

using Rows = BasicRows<const void>;
using MutableRows = BasicRows<void>;

}  // namespace tilewright
