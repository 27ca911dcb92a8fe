// The GPU kernels of gradient_report, check_and_unscale and clip_to_norm. A block takes one chunk.
#include "ops/finite/cuda/gradient_cuda_kernels.h"

#include <limits>

#include "cuda/pack.cuh"
#include "ops/finite/tally.h"

namespace tilewright::finite::on_cuda {
namespace {

using namespace cuda;

constexpr double infinity = std::numeric_limits<double>::infinity();

struct Chunk {
  char* data;
  int bytes;
  DType dtype;
  int tensor;

  /// The base-2 logarithm of an element's size in bytes.
  __device__ int log_size() const {
    return dtype == DType::float64 ? 3 : dtype == DType::float32 ? 2 : 1;
  }

  __device__ int count() const { return bytes >> log_size(); }

  __device__ double element(int i) const {
    return dtype == DType::float64 ? reinterpret_cast<const double*>(data)[i]
                                   : load_float(data, dtype, i);
  }
};

/// Finds this block's chunk by a binary search of the table.
__device__ Chunk own_chunk(const ChunkTable& table) {
  int tensor = 0;
  for (int end = table.count; end - tensor > 1;) {
    const int middle = (tensor + end) / 2;
    (table.entries[middle].first_chunk <= blockIdx.x ? tensor : end) = middle;
  }
  const auto entry = table.entries[tensor];
  const bool last = blockIdx.x + 1 == table.entries[tensor + 1].first_chunk;
  const int64_t offset = int64_t{blockIdx.x - entry.first_chunk} * block_chunk_bytes;
  return {const_cast<char*>(entry.data) + offset, last ? entry.last_chunk_bytes : block_chunk_bytes,
          entry.dtype, tensor};
}

__device__ int thread_in_block() { return static_cast<int>(threadIdx.x); }

/// Combines `value` over the block in a fixed order, so that every thread gets the same bits.
template <class Combine>
__device__ double across_block(double value, Combine combine) {
#pragma unroll
  for (int bit = warp_size / 2; bit > 0; bit /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
  }
  auto& warps = block_shared<double[scan_threads / warp_size]>();
  if (lane_number() == 0) warps[threadIdx.x / warp_size] = value;
  __syncthreads();
  value = warps[0];
#pragma unroll
  for (int warp = 1; warp < scan_threads / warp_size; ++warp) value = combine(value, warps[warp]);
  __syncthreads();
  return value;
}

__device__ double block_sum(double value) {
  return across_block(value, [](double a, double b) { return a + b; });
}

/// Counts a thread's NaNs in the high half of a word and its Infs in the low half. The totals of a
/// whole warp still fit there.
class Counter {
 public:
  template <class Float>
  __device__ void add(Float value) {
    if (!isfinite(value)) halves_ += isnan(value) ? 0x10000 : 1;
  }

  /// Counts `value` as what it will be once it is rounded to `T`.
  template <class T>
  __device__ void add_as(float value) {
    constexpr float overflow = std::is_same_v<T, Half>       ? 65520.0F
                               : std::is_same_v<T, BFloat16> ? 0x1.ffp127F
                                                             : static_cast<float>(infinity);
    if (!(fabsf(value) < overflow)) halves_ += isnan(value) ? 0x10000 : 1;
  }

  /// Adds the warp's counts to the tensor's. The whole warp must call. Integer atomics give the
  /// same result in any order.
  __device__ void publish(const ChunkTable& table, int tensor) {
    if (table.nans == nullptr || !__any_sync(all_lanes, halves_ != 0)) return;
#pragma unroll
    for (int bit = warp_size / 2; bit > 0; bit /= 2) {
      halves_ += __shfl_xor_sync(all_lanes, halves_, bit);
    }
    if (lane_number() != 0) return;
    atomicAdd(table.nans + tensor, static_cast<unsigned long long>(halves_ >> 16));
    atomicAdd(table.infs + tensor, static_cast<unsigned long long>(halves_ & 0xffff));
  }

 private:
  uint32_t halves_ = 0;
};

// ---- The norm

/// Loads the 16 bytes at `offset` one element at a time, with zeros past the end. A thread thus has
/// the same elements as in an aligned chunk, and alignment cannot change a sum.
template <class T>
__device__ VectorPack<T> load_padded(const Chunk& chunk, int offset) {
  const auto* from = reinterpret_cast<const T*>(chunk.data);
  const int first = offset / static_cast<int>(sizeof(T));
  VectorPack<T> pack{};
#pragma unroll
  for (int e = 0; e < pack.size; ++e) {
    if (first + e >= chunk.count()) continue;
    if constexpr (sizeof(T) == 4) {
      pack.words[e] = __float_as_uint(from[first + e]);
    } else {
      pack.words[e / 2] |= uint32_t{from[first + e].bits} << (e % 2 * 16);
    }
  }
  return pack;
}

/// Sums the squares of this thread's elements in float32. The result is not finite if it cannot be
/// trusted, which includes any NaN or Inf among the elements.
template <class T>
__device__ double sum_of_squares(const Chunk& chunk) {
  using P = VectorPack<T>;
  float sums[4] = {};
  uint32_t bits = 0;
  const auto add_squares = [&](const P& pack) {
    float values[P::size];
    pack.unpack(values);
#pragma unroll
    for (int e = 0; e < P::size; ++e) sums[e % 4] = fmaf(values[e], values[e], sums[e % 4]);
    bits |= pack.words[0] | pack.words[1] | pack.words[2] | pack.words[3];
  };

  constexpr int stride = scan_threads * vector_bytes;
  const int first = thread_in_block() * vector_bytes;
  if (chunk.bytes == block_chunk_bytes &&
      reinterpret_cast<uintptr_t>(chunk.data) % vector_bytes == 0) {
    P packs[chunk_items];
#pragma unroll
    for (int k = 0; k < chunk_items; ++k) {
      packs[k] = P::load(reinterpret_cast<const T*>(chunk.data + first + (k * stride)));
    }
#pragma unroll
    for (const P& pack : packs) add_squares(pack);
  } else {
#pragma unroll 1
    for (int at = first; at < chunk.bytes; at += stride) add_squares(load_padded<T>(chunk, at));
  }
  const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  const bool all_zero = (bits & (sizeof(T) == 4 ? 0x7fffffffU : 0x7fff7fffU)) == 0;
  return all_zero || sum >= least_trusted_sum ? sum : infinity;
}

/// The chunk's norm, summed in float64 and in units of the largest magnitude. It also counts NaNs
/// and Infs. Repeated reads of the chunk come from the cache.
__device__ double careful_norm(const Chunk& chunk, const MeasureArgs& args) {
  const auto larger_or_nan = [](double a, double b) { return a > b || isnan(a) ? a : b; };
  Counter counter;
  double largest = 0;
#pragma unroll 4
  for (int i = thread_in_block(); i < chunk.count(); i += scan_threads) {
    const double value = chunk.element(i);
    counter.add(value);
    largest = larger_or_nan(largest, fabs(value));
  }
  counter.publish(args.table, chunk.tensor);
  largest = across_block(largest, larger_or_nan);
  const double power = args.norm_type;
  if (largest == 0 || !isfinite(largest) || power == infinity) return largest;

  double sum = 0;
#pragma unroll 1
  for (int i = thread_in_block(); i < chunk.count(); i += scan_threads) {
    const double term = fabs(chunk.element(i)) / largest;
    sum += power == 2 ? term * term : power == 1 ? term : exp2(power * log2(term));
  }
  sum = block_sum(sum);
  return largest * (power == 2 ? sqrt(sum) : power == 1 ? sum : exp2(log2(sum) / power));
}

__global__ void __launch_bounds__(scan_threads, 4)
    measure(const __grid_constant__ MeasureArgs args) {
  const Chunk chunk = own_chunk(args.table);
  double norm = infinity;
  if (args.norm_type == 2 && chunk.dtype != DType::float64) {
    norm = sqrt(block_sum(chunk.dtype == DType::float32   ? sum_of_squares<float>(chunk)
                          : chunk.dtype == DType::float16 ? sum_of_squares<Half>(chunk)
                                                          : sum_of_squares<BFloat16>(chunk)));
  }
  if (!isfinite(norm)) norm = careful_norm(chunk, args);
  if (threadIdx.x == 0) args.norms[blockIdx.x] = norm;
}

// ---- Scaling. A factor of one writes nothing.

template <class T>
__device__ void scale_as(const Chunk& chunk, const Factor& factor, Counter& counter) {
  using P = VectorPack<T>;
  auto* data = reinterpret_cast<T*>(chunk.data);
  const auto to_boundary = -reinterpret_cast<uintptr_t>(data) % vector_bytes / sizeof(T);
  const int head = min(chunk.count(), static_cast<int>(to_boundary));
  const int vectors = (chunk.count() - head) / P::size;
  const auto scaled = [&](float value) {
    const float product = value * factor.first * factor.second;
    counter.add_as<T>(product);
    return product;
  };

  P packs[chunk_items] = {};
#pragma unroll
  for (int k = 0; k < chunk_items; ++k) {
    const int at = (k * scan_threads) + thread_in_block();
    if (at < vectors) packs[k] = P::load(data + head + (at * P::size));
  }
#pragma unroll
  for (int k = 0; k < chunk_items; ++k) {
    const int at = (k * scan_threads) + thread_in_block();
    if (at >= vectors) break;
    float values[P::size];
    packs[k].unpack(values);
#pragma unroll
    for (float& value : values) value = scaled(value);
    if (factor.whole != 1) P::store(data + head + (at * P::size), values);
  }

  // Each element before the first whole vector, or after the last, gets a thread of its own.
  int edge = thread_in_block();
  if (edge >= head) edge += vectors * P::size;
  if (edge >= chunk.count()) return;
  const float value = scaled(widen(data[edge]));
  if (factor.whole != 1) data[edge] = round_to<T>(value);
}

__device__ void scale_doubles(const Chunk& chunk, double factor, Counter& counter) {
  auto* data = reinterpret_cast<double*>(chunk.data);
#pragma unroll 4
  for (int i = thread_in_block(); i < chunk.count(); i += scan_threads) {
    const double product = data[i] * factor;
    counter.add(product);
    if (factor != 1) data[i] = product;
  }
}

__global__ void __launch_bounds__(scan_threads, 4) scale(const __grid_constant__ ScaleArgs args) {
  const bool clips = args.table.nans == nullptr;
  const Factor factor = clips ? clipping(*static_cast<const double*>(args.scalar), args.max_norm)
                              : unscaling(*static_cast<const float*>(args.scalar));
  if (clips && factor.whole == 1) return;

  const Chunk chunk = own_chunk(args.table);
  Counter counter;
  switch (chunk.dtype) {
    case DType::float32: scale_as<float>(chunk, factor, counter); break;
    case DType::float16: scale_as<Half>(chunk, factor, counter); break;
    case DType::bfloat16: scale_as<BFloat16>(chunk, factor, counter); break;
    default: scale_doubles(chunk, factor.whole, counter);
  }
  counter.publish(args.table, chunk.tensor);
}

}  // namespace

Kernel<MeasureArgs> measure_kernel() { return entry<measure>(); }
Kernel<ScaleArgs> scale_kernel() { return entry<scale>(); }

}  // namespace tilewright::finite::on_cuda
