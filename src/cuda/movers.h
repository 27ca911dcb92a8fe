// Kernels that only move memory.
#pragma once

#include "cuda/rows.h"

namespace tilewright::cuda {

struct CopyArgs {
  Rows from;
  Rows to;
  Divisor row_units = 1;
  int64_t units = 0;
};

/// A thread for each unit of 1, 2, 4, 8 or 16 bytes.
Kernel<CopyArgs> copy_kernel(int unit_bytes);

struct ReadArgs {
  static constexpr int items = 8;  ///< Vectors a thread.

  const void* data;
  int64_t vectors;
  uint32_t* parity;
};

Kernel<ReadArgs> read_kernel();

}  // namespace tilewright::cuda
