#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx {

/// Part of a row that starts at a block.
struct PackedRow {
  MXFormat format;
  const std::uint8_t* data;
  const std::uint8_t* scale;
};

/// Where values go.
struct FloatRow {
  DType dtype;
  void* values;
  int64_t length;
  bool streaming = false;
};

struct DequantizeKernels {
  void (*dequantize)(const FloatRow& out, PackedRow in);
};

/// The rows of an MX tensor whose last axis has no gaps.
struct PackedRows {
  MXFormat format;
  Rows data;
  Rows scale;

  PackedRow at(int64_t row, int64_t col) const {
    return {format, data.at<std::uint8_t>(row) + data_bytes(format, col),
            scale.at<std::uint8_t>(row) + (col / block_size)};
  }
};

}  // namespace tilewright::mx
