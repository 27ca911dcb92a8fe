// The interface of scatter_mean_div's GPU kernel.
#pragma once

#include "cuda/rows.h"

namespace tilewright::scatter::on_cuda {

inline constexpr int div_threads = 256;
inline constexpr int div_items = 4;  ///< The packs that each thread takes.

struct DivArgs {
  cuda::Rows src;
  cuda::Rows count;
  cuda::Rows out;
  DType count_dtype;
  int count_size;
  cuda::Divisor row_packs;
  int64_t packs;
};

cuda::Kernel<DivArgs> div_kernel(DType dtype, bool vectors);

}  // namespace tilewright::scatter::on_cuda
