// Sums and means with atomics. This method needs no sort, but its rounding depends on timing. A
// *run* is a sequence of rows with the same key, which are added in registers before one atomic.
#include "ops/scatter/cuda/checked_index.cuh"
#include "ops/scatter/cuda/mean_arithmetic.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

/// Reorders a warp's rows so that equal keys are adjacent, and returns the lane whose row this lane
/// takes. `peers` is the mask of the lanes with this lane's key, and `leader` is the first of them.
__device__ int group_equal_keys(unsigned peers, int leader) {
  const int lane = lane_number();
  // A prefix sum turns this into the end of the leader's run.
  int end = lane == leader ? __popc(peers) : 0;
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int before = __shfl_up_sync(all_lanes, end, distance);
    if (lane >= distance) end += before;
  }
  auto& order = block_shared<int[mean_threads]>();
  const int position = __shfl_sync(all_lanes, end, leader) - __popc(peers >> lane);
  order[threadIdx.x - lane + position] = lane;
  __syncwarp();
  return order[threadIdx.x];
}

/// Where several groups of lanes end in the same run, the first group collects their sums. Narrow
/// rows get little other merging, because their groups walk few rows. Returns whether this lane
/// still has sums to write.
template <int pack>
__device__ bool merge_groups(float (&sums)[pack], int run, int lanes) {
  const int lane = lane_number();
  for (int distance = lanes; distance < warp_size; distance *= 2) {
    const bool same =
        __shfl_down_sync(all_lanes, run, distance) == run && lane + distance < warp_size;
#pragma unroll
    for (float& sum : sums) {
      const float next = __shfl_down_sync(all_lanes, sum, distance);
      if (same) sum += next;
    }
  }
  return lanes == warp_size || __shfl_up_sync(all_lanes, run, lanes) != run || lane < lanes;
}

/// Values smaller than this cannot overflow a float32 sum, however many rows there are.
constexpr float least_large = 0x1p127F / large_unit;

/// Adds the values that could overflow `args.sums` to `args.large_sums` instead, and zeroes them.
template <int pack>
__device__ void divert_large(const AtomicArgs& args, int64_t position, float (&values)[pack]) {
  float large[pack];
#pragma unroll
  for (int e = 0; e < pack; ++e) {
    const bool is_large = fabsf(values[e]) >= least_large;
    large[e] = is_large ? values[e] * (1 / large_unit) : 0;
    if (is_large) values[e] = 0;
  }
  add_atomically(args.large_sums + position, large);
  *args.any_large = 1;
}

/// A warp takes one tile of columns from 32 consecutive rows. Each group of `lanes` lanes walks
/// `lanes` of those rows, and issues one atomic for each run of equal keys.
template <class P>
__global__ void __launch_bounds__(mean_threads) add_rows(const __grid_constant__ AtomicArgs args) {
  using T = typename P::Element;
  const MeanOperands& operands = args.operands;
  const Sizes& sizes = operands.sizes;
  const RowLayout& layout = operands.layout;
  const int lane = lane_number();
  const int lanes = layout.lanes;
  const auto [job, tile] = divide(thread_number() / warp_size, layout.tiles);
  const int64_t copy = job / ceil_div(sizes.entries(), warp_size);
  if (copy >= sizes.copies) return;

  // Each lane looks up one row. The key is -1 past the last row, and for an index out of range.
  const auto entry = static_cast<uint32_t>(
      ((job - (copy * ceil_div(sizes.entries(), warp_size))) * warp_size) + lane);
  int key = -1;
  long long offset = 0;
  if (entry < sizes.entries()) {
    const uint32_t list = entry / static_cast<uint32_t>(sizes.length);
    key = key_of(args.index, sizes, entry, list);
    offset = offset_of(operands.src, copy + list) +
             ((entry - (list * sizes.length)) * operands.src_stride * bytes_of<T>);
  }
  const unsigned peers = __match_any_sync(all_lanes, key);
  const int leader = __ffs(static_cast<int>(peers)) - 1;
  if (lane == leader && key >= 0 && tile == 0 && copy == 0) {
    atomicAdd(args.counts + key, __popc(peers));
  }
  const bool repeats = __any_sync(all_lanes, lane != leader);
  if (repeats) {
    const int source = group_equal_keys(peers, leader);
    key = __shfl_sync(all_lanes, key, source);
    offset = __shfl_sync(all_lanes, offset, source);
  }

  const int64_t col = ((tile * lanes) + (lane & (lanes - 1))) * P::size;
  const bool in_row = col < layout.width;
  int run = -1;
  float sums[P::size] = {};
  const auto position = [&] { return (((copy * sizes.keys()) + run) * layout.width) + col; };
  const auto flush = [&] {
    if (run >= 0 && in_row) add_atomically(args.sums + position(), sums);
  };
  for (int done = 0; done < lanes; done += rows_in_flight) {
    P packs[rows_in_flight] = {};
    int keys[rows_in_flight];
#pragma unroll
    for (int k = 0; k < rows_in_flight; ++k) {
      if (done + k >= lanes) break;
      const int source = (lane & -lanes) + done + k;
      keys[k] = __shfl_sync(all_lanes, key, source);
      const char* row = operands.src.base + __shfl_sync(all_lanes, offset, source);
      // The rows are marked for early eviction, so that the sums stay in the L2 cache.
      if (keys[k] >= 0 && in_row) packs[k] = P::load_once(reinterpret_cast<const T*>(row) + col);
    }
#pragma unroll
    for (int k = 0; k < rows_in_flight; ++k) {
      if (done + k >= lanes) break;
      const bool continues = keys[k] == run;
      if (!continues) flush();
      run = keys[k];
      float values[P::size];
      packs[k].unpack(values);
      float peak = 0;
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
      if (!std::is_same_v<T, Half> && peak >= least_large) divert_large(args, position(), values);
#pragma unroll
      for (int e = 0; e < P::size; ++e) sums[e] = continues ? sums[e] + values[e] : values[e];
    }
  }
  if (!repeats || merge_groups(sums, run, lanes)) flush();
}

template <class P>
__global__ void divide_sums(const __grid_constant__ AtomicArgs args) {
  const Sizes& sizes = args.operands.sizes;
  const int64_t width = args.operands.layout.width;
  const int64_t first = thread_number() * P::size;
  if (first == 0) report_bad_entry(args.index);
  const int64_t row = first / width;
  const int64_t copy = row / sizes.keys();
  if (copy >= sizes.copies) return;
  const auto key = static_cast<uint32_t>(row - (copy * sizes.keys()));
  float sums[P::size];
  Pack<float, P::size>::load(args.sums + first).unpack(sums);
  const int64_t col = first - (row * width);
  const int count = args.counts[key];
  if (*args.any_large == 0) return write_mean<P>(args.operands, copy, key, col, sums, count);

  // Rounding in the running total could push the mean of finite values past the dtype's largest
  // value, so the total is clamped.
  constexpr double largest =
      std::is_same_v<typename P::Element, float> ? 0x1.fffffep127 : 0x1.fep127;
  double totals[P::size];
#pragma unroll
  for (int e = 0; e < P::size; ++e) {
    totals[e] = sums[e] + (double{args.large_sums[first + e]} * large_unit);
    if (isfinite(totals[e])) totals[e] = fmin(fmax(totals[e], -largest * count), largest * count);
  }
  write_mean<P>(args.operands, copy, key, col, totals, count);
}

template <class P>
AtomicKernels atomic_kernels_for() {
  return {entry<add_rows<P>>(), entry<divide_sums<P>>()};
}

}  // namespace

AtomicKernels atomic_kernels(DType dtype, int pack) {
  return with_float_type(dtype, [&]<class T>() {
    return pack == 1 ? atomic_kernels_for<Pack<T, 1>>()
                     : atomic_kernels_for<Pack<T, atomic_pack>>();
  });
}

}  // namespace tilewright::scatter::on_cuda
