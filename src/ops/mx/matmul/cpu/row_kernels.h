// The kernels around an engine, which read a product's rows and finish its sums.
#pragma once

#include "ops/mx/convert/cpu/dequantize_kernels.h"

namespace tilewright::mx::on_cpu {

struct PlainRow {
  DType dtype;
  const void* values;
  int64_t length;
};

/// Part of a row of a result, whose values are sums * factors + bias. `factors` and `bias` may be
/// null.
struct RowSums {
  float* sums;
  const float* factors = nullptr;
  const float* bias = nullptr;
};

/// A matrix of 32-bit values to transpose. Strides count values, not bytes.
struct Transposition {
  const void* from;
  int64_t from_stride;
  int64_t rows;  ///< `rows` and `cols` are the source's.
  int64_t cols;
  void* to;
  int64_t to_stride;
};

struct RowKernels {
  void (*widen)(const PlainRow& in, float* out);

  /// Computes the row's values, and rounds them into `out`. A float32 `out` may be the same memory
  /// as the sums or the bias.
  void (*finish)(const FloatRow& out, RowSums row);

  void (*transpose)(const Transposition& job);
};

}  // namespace tilewright::mx::on_cpu
