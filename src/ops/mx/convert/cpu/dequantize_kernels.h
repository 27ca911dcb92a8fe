// The CPU kernel of mx_dequantize, through which products also read MX activations.
#pragma once

#include "ops/mx/format/cpu/stored_rows.h"

namespace tilewright::mx::on_cpu {

/// Where values go.
struct FloatRow {
  DType dtype;
  void* values;
  int64_t length;
  bool streaming = false;
};

struct DequantizeKernels {
  void (*dequantize)(const FloatRow& out, StoredRow in);
};

}  // namespace tilewright::mx::on_cpu
