// Sorts pairs of keys and values with CUB's radix sort.
#include "cuda/sort.h"

#include <cub/device/device_radix_sort.cuh>

namespace tilewright::cuda {

void sort_pairs(const Stream& stream, Scratch& scratch, Pairs from, Pairs to, int count, int bits) {
  if (count == 0) return;
  std::size_t bytes = 0;
  const auto sort = [&](void* temporary) {
    cudaGetLastError();  // Clear the caller's last failure, which CUB would report as its own.
    stream.check(cub::DeviceRadixSort::SortPairs(temporary, bytes, from.keys, to.keys, from.values,
                                                 to.values, count, 0, bits,
                                                 static_cast<cudaStream_t>(stream.handle())),
                 "sorting");
  };
  sort(nullptr);  // This call only sets `bytes`.
  sort(scratch.take<std::byte>(static_cast<int64_t>(bytes) + 1));
}

}  // namespace tilewright::cuda
