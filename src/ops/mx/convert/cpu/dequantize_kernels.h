// The interface of mx_dequantize's CPU kernel. Products use it too, to read MX activations.
#pragma once

#include "ops/mx/format/cpu/stored_rows.h"

namespace tilewright::mx::on_cpu {

/// A row, or a part of one, that a kernel writes.
struct FloatRow {
  DType dtype;
  void* values;
  int64_t length;
  bool streaming = false;  ///< Whether to use non-temporal stores.
};

struct DequantizeKernels {
  void (*dequantize)(const FloatRow& out, StoredRow in);
};

}  // namespace tilewright::mx::on_cpu
