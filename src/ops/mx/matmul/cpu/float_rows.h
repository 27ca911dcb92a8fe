// The rows that products read and write, whatever their dtype.
#pragma once

#include "cpu/call.h"
#include "ops/mx/matmul/cpu/row_kernels.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx::on_cpu {

/// Rows of bfloat16 values, seen as the words that hold their pairs.
struct PairRows {
  const Word* first;
  int64_t stride;
};

/// Reads activations as float32, whether they are plain floats or an MX tensor.
class RowReader {
 public:
  /// With `order`, row i is row order[i] of `a`.
  RowReader(cpu::Call& call, const Activations& a, const int64_t* order = nullptr);

  /// Returns a reader whose row 0 is this one's `row`.
  RowReader from(int64_t row) const {
    RowReader rest = *this;
    rest.first_ += row;
    return rest;
  }

  /// How many bfloat16 terms add up to a value.
  int terms() const;

  /// The rows themselves, if they are bfloat16 and an engine can read them as fast as a copy.
  std::optional<PairRows> as_pairs() const;

  /// `cols` must begin at the start of a block.
  void read(int64_t row, Range cols, float* out) const;

 private:
  decltype(RowKernels::widen) widen_;
  decltype(DequantizeKernels::dequantize) dequantize_;
  DType dtype_ = DType::float32;
  Rows plain_;
  std::optional<StoredRows> stored_;
  const int64_t* order_;
  int64_t first_ = 0;
};

/// Returns how many terms the activations need, which is usually `a.terms()`. Returns
/// `too_small_for_terms` if AMX is in use and the first `rows` rows, of `length` values each, hold
/// a value whose last bits lie below the smallest normal float. Pass `least_factor` if the values
/// will first be multiplied, in float32, by factors of at least that magnitude.
int terms_of(const cpu::Call& call, const RowReader& a, int64_t rows, int64_t length,
             std::optional<float> least_factor = std::nullopt);

/// Finds the rows of a result whose last axis has no gaps.
class RowWriter {
 public:
  explicit RowWriter(const MutableTensorView& view, bool streaming = false)
      : dtype_(view.dtype), rows_(view, view.rank() - 1), streaming_(streaming) {}

  /// Returns a writer whose row 0 is this one's `row`.
  RowWriter from(int64_t row) const {
    RowWriter rest = *this;
    rest.first_ += row;
    return rest;
  }

  FloatRow part(int64_t row, Range cols) const {
    return {dtype_, rows_.at<std::byte>(first_ + row) + (cols.begin * size_of(dtype_)), cols.size(),
            streaming_};
  }

 private:
  DType dtype_;
  MutableRows rows_;
  bool streaming_;
  int64_t first_ = 0;
};

}  // namespace tilewright::mx::on_cpu
