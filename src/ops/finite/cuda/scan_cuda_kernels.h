// The arguments of non_finite_check's GPU kernels.
#pragma once

#include "cuda/rows.h"

namespace tilewright::finite::on_cuda {

inline constexpr int scan_threads = 256;

/// A warp scans one chunk, and each of its lanes takes eight vectors.
inline constexpr int chunk_bytes = cuda::warp_size * 8 * cuda::vector_bytes;

/// The list travels as the kernel's argument, so nothing is copied to the device and a graph
/// captures it by value.
template <int capacity>
struct Table {
  struct Entry {
    const char* data;
    std::uint32_t first_chunk;
    std::uint16_t last_chunk_bytes;
    DType dtype;
  };

  Entry entries[capacity + 1];  ///< The entry after the last holds only the total of chunks.
  int count;
  float* flag;
};

// These capacities fill 4 KB and 32 KB, the limits on a kernel's arguments before and since
// CUDA 12.1.
inline constexpr int small_table = 250;
inline constexpr int large_table = 2040;

template <int capacity>
cuda::Kernel<Table<capacity>> list_kernel();

/// For a tensor with gaps, or one that is not aligned to its elements.
struct StridedArgs {
  static constexpr int items = 8;

  cuda::Rows elements;
  int64_t count;
  DType dtype;
  float* flag;
};

cuda::Kernel<StridedArgs> strided_kernel();

}  // namespace tilewright::finite::on_cuda
