// What a single block needs to check offsets or an index, and to cut its groups into bands.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mx/matmul/cuda/bands.h"

namespace tilewright::mx::on_cuda {

inline constexpr int list_warps = list_threads / cuda::warp_size;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }

/// An exclusive prefix sum. Calls `use(i, sum of the sizes before i)` for each i below `count`, and
/// returns the total. The whole block must call.
template <class SizeOf, class Use>
__device__ int scan(int count, SizeOf size_of, Use use) {
  auto& warp_sums = cuda::block_shared<int[list_warps]>();
  const int lane = cuda::lane_number();
  const int warp = thread_index() / cuda::warp_size;
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += list_threads) {
    const int i = first + thread_index();
    const int size = i < count ? size_of(i) : 0;
    int sum = size;
#pragma unroll
    for (int distance = 1; distance < cuda::warp_size; distance *= 2) {
      const int below = __shfl_up_sync(cuda::all_lanes, sum, distance);
      if (lane >= distance) sum += below;
    }
    if (lane == cuda::warp_size - 1) warp_sums[warp] = sum;
    __syncthreads();
#pragma unroll
    for (int other = 0; other < list_warps; ++other) {
      if (other == warp) sum += total;
      total += warp_sums[other];
    }
    if (i < count) use(i, sum - size);
    __syncthreads();
  }
  return total;
}

struct Group {
  Range rows;
  int number;
};

/// Cuts the groups into bands, and clears the list's spare entries. The whole block must call.
template <class GroupAt>
__device__ void list_bands(const BandList& list, int groups, GroupAt group_at) {
  const Cut& cut = list.cut;
  if (cut.bands == 0) return;
  const auto bands_in = [&](int i) {
    return static_cast<int>(ceil_div(group_at(i).rows.size() * cut.terms, cut.tile_tokens));
  };
  const int used = scan(groups, bands_in, [&](int i, int next) {
    const Group group = group_at(i);
    const int64_t end = group.rows.end * cut.terms;
#pragma unroll 1
    for (int64_t first = group.rows.begin * cut.terms; first < end; first += cut.tile_tokens) {
      const auto count = static_cast<int>(min(end - first, int64_t{cut.tile_tokens}));
      list.bands[next++] = {first, count, group.number};
    }
  });
  for (int spare = used + thread_index(); spare < cut.bands; spare += list_threads) {
    list.bands[spare] = {};
  }
}

/// Calls `is_bad(i)` for each i below `count`, and returns the first i for which it is true, or -1.
/// The whole block must call. There is a barrier before the calls of `is_bad`, and another after
/// them.
template <class IsBad>
__device__ int find_first(int count, IsBad is_bad) {
  auto& from_end = cuda::block_shared<int>();
  if (threadIdx.x == 0) from_end = 0;
  __syncthreads();
#pragma unroll 4
  for (int i = thread_index(); i < count; i += list_threads) {
    if (is_bad(i)) atomicMax(&from_end, count - i);
  }
  __syncthreads();
  return from_end > 0 ? count - from_end : -1;
}

}  // namespace tilewright::mx::on_cuda
