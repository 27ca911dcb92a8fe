// The CPU kernels of mhc_reduce and its backward pass: a weighted sum of a token's streams, and
// their dot products with one row.
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/mhc/streams.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

constexpr int64_t bytes_ahead = 1024;

template <class T>
[[gnu::flatten]] void combine(const Streams& original, const float* weights, void* out,
                              bool streaming) {
  const Streams streams = original;  // a copy that the stores cannot alias
  const T* first = static_cast<const T*>(streams.first);
  write_row<Order::any>(
      static_cast<T*>(out), streams.width, streaming, [&](int64_t at, auto count) {
        Pack sum{};
        for (int64_t j = 0; j < streams.count; ++j) {
          const T* x = first + (j * streams.stride) + at;
          prefetch_pack(x, bytes_ahead);
          sum = fma(splat_pack(load_vector<float>(weights + j)), load<Order::any>(x, count), sum);
        }
        return sum;
      });
}

// We take four streams at a time, because one sequence of reads does not keep memory busy. Each
// strip is summed in float32, and the strips in float64.
template <class T>
[[gnu::flatten]] void dots(const Streams& streams, const void* other_row, double* out) {
  constexpr int group_size = 4;
  const T* other = static_cast<const T*>(other_row);
  for (int64_t first = 0; first < streams.count; first += group_size) {
    const int64_t members = min<int64_t>(group_size, streams.count - first);
    double totals[group_size] = {};
    for (int64_t col = 0; col < streams.width; col += backward_strip) {
      Pack sums[group_size] = {};
      for_each_pack({col, min(col + backward_strip, streams.width)}, [&](int64_t at, auto count) {
        const Pack factor = load<Order::any>(other + at, count);
        TILEWRIGHT_UNROLL
        for (int i = 0; i < group_size; ++i) {  // a short group repeats its last stream
          const T* x = static_cast<const T*>(streams.first) + at +
                       ((first + min<int64_t>(i, members - 1)) * streams.stride);
          prefetch_pack(x, bytes_ahead);
          sums[i] = fma(load<Order::any>(x, count), factor, sums[i]);
        }
      });
      TILEWRIGHT_UNROLL
      for (int i = 0; i < group_size; ++i) totals[i] += sum_lanes(sums[i].low + sums[i].high);
    }
    for (int64_t i = 0; i < members; ++i) out[first + i] = totals[i];
  }
}

constexpr ReduceKernels reduce_kernels{.combine = TILEWRIGHT_BY_FLOAT_TYPE(combine),
                                       .dots = TILEWRIGHT_BY_FLOAT_TYPE(dots)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::reduce_kernels);
