// The GPU kernel of scatter_mean_div, which multiplies each row by the reciprocal of its count.
#include "ops/scatter/cuda/div_cuda_kernels.h"

#include "cuda/pack.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

__device__ float count_from(uint64_t bits, const DivArgs& args) {
  const DType dtype = args.count_dtype;
  if (dtype == DType::float32) return __uint_as_float(static_cast<uint32_t>(bits));
  if (dtype == DType::uint8 || dtype == DType::uint16 || dtype == DType::uint32 ||
      dtype == DType::uint64) {
    return static_cast<float>(bits);
  }
  const int spare = 64 - (8 * args.count_size);
  return static_cast<float>(static_cast<int64_t>(bits << spare) >> spare);
}

template <class P>
__global__ void __launch_bounds__(div_threads, 4)
    divide_rows(const __grid_constant__ DivArgs args) {
  using T = typename P::Element;
  const int64_t first = (int64_t{blockIdx.x} * div_threads * div_items) + threadIdx.x;

  // Past the end, a thread loads the last pack again and stores nothing.
  const T* sources[div_items];
  const void* counters[div_items];
  T* targets[div_items];
#pragma unroll
  for (int k = 0; k < div_items; ++k) {
    const auto [row, pack] = divide(min(first + (k * div_threads), args.packs - 1), args.row_packs);
    sources[k] = row_at<const T>(args.src, row) + (pack * P::size);
    counters[k] = row_at<const void>(args.count, row);
    targets[k] = row_at<T>(args.out, row) + (pack * P::size);
  }

  // The switch on the dtype is outside the loads, and the counts are converted later, so that no
  // load waits for another.
  uint64_t counts[div_items] = {};
  const auto load_counts = [&]<class Bits>(Bits) {
#pragma unroll
    for (int k = 0; k < div_items; ++k) counts[k] = *static_cast<const Bits*>(counters[k]);
  };
  switch (args.count_size) {
    case 1: load_counts(uint8_t{}); break;
    case 2: load_counts(uint16_t{}); break;
    case 4: load_counts(uint32_t{}); break;
    default: load_counts(uint64_t{});
  }
  P packs[div_items];
#pragma unroll
  for (int k = 0; k < div_items; ++k) packs[k] = P::load(sources[k]);

#pragma unroll
  for (int k = 0; k < div_items; ++k) {
    const float count = count_from(counts[k], args);
    const float factor = count == 0 ? 1 : 1 / count;
    float values[P::size];
    packs[k].unpack(values);
#pragma unroll
    for (float& value : values) value *= factor;
    if (first + (k * div_threads) < args.packs) P::store(targets[k], values);
  }
}

}  // namespace

Kernel<DivArgs> div_kernel(DType dtype, bool vectors) {
  return with_pack(dtype, vectors, [&]<class P>() { return entry<divide_rows<P>>(); });
}

}  // namespace tilewright::scatter::on_cuda
