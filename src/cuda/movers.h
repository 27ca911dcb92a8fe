// The arguments of the kernels that only copy or read memory.
#pragma once

#include "cuda/rows.h"

namespace tilewright::cuda {

struct CopyArgs {
  Rows from;
  Rows to;
  Divisor row_units = 1;
  int64_t units = 0;
};

/// Each thread copies one unit of 1, 2, 4, 8 or 16 bytes.
Kernel<CopyArgs> copy_kernel(int unit_bytes);

struct ReadArgs {
  static constexpr int items = 8;  ///< How many vectors each thread reads.

  const void* data;
  int64_t vectors;
  uint32_t* parity;
};

Kernel<ReadArgs> read_kernel();

}  // namespace tilewright::cuda
