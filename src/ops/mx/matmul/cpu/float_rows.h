// The rows that products read and write, whatever their dtype.
#pragma once

#include "cpu/call.h"
#include "ops/mx/matmul/cpu/matmul_kernels.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx {

/// Reads either kind of activations as float32.
class RowReader {
 public:
  /// With `order`, row i is row order[i] of `a`.
  RowReader(cpu::Call& call, const Activations& a, const int64_t* order = nullptr);

  /// Without the rows before `row`.
  RowReader from(int64_t row) const {
    RowReader rest = *this;
    rest.first_ += row;
    return rest;
  }

  bool fits_bfloat16() const { return packed_ || dtype_ == DType::bfloat16; }

  /// `cols` starts at a block.
  void read(int64_t row, Range cols, float* out) const;

 private:
  decltype(MatmulKernels::widen) widen_;
  decltype(DequantizeKernels::dequantize) dequantize_;
  DType dtype_ = DType::float32;
  Rows plain_;
  std::optional<PackedRows> packed_;
  const int64_t* order_;
  int64_t first_ = 0;
};

/// A result whose last axis has no gaps.
class RowWriter {
 public:
  explicit RowWriter(const MutableTensorView& view)
      : dtype_(view.dtype), rows_(view, view.rank() - 1) {}

  /// Without the rows before `row`.
  RowWriter from(int64_t row) const {
    RowWriter rest = *this;
    rest.first_ += row;
    return rest;
  }

  FloatRow part(int64_t row, Range cols) const {
    return {dtype_, rows_.at<std::byte>(first_ + row) + (cols.begin * size_of(dtype_)),
            cols.size()};
  }

 private:
  DType dtype_;
  MutableRows rows_;
  int64_t first_ = 0;
};

/// Part of a row of a matrix with any strides, so that a bias need not be copied as a whole.
void read_strided(const cpu::Call& call, const TensorView& view, int64_t row, Range cols,
                  float* out);

}  // namespace tilewright::mx
