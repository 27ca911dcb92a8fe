#include "ops/mx/experts/cuda/route_kernels.h"

#include "cuda/index_report.cuh"
#include "cuda/pack.cuh"
#include "ops/mx/matmul/cuda/slabs.cuh"

namespace tilewright::mx {
namespace {

using namespace cuda;

constexpr int route_warps = route_threads / warp_size;

__device__ int thread_index() { return static_cast<int>(threadIdx.x); }

/// Calls `use(i, the sum of all sizes before)` for each i below `count`, and returns the sum of
/// all. The whole block must call.
template <class SizeOf, class Use>
__device__ int scan(int count, SizeOf size_of, Use use) {
  auto& warp_sums = block_shared<int[route_warps]>();
  const int lane = lane_number();
  const int warp = thread_index() / warp_size;
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += route_threads) {
    const int i = first + thread_index();
    const int size = i < count ? size_of(i) : 0;
    int sum = size;
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      const int below = __shfl_up_sync(all_lanes, sum, distance);
      if (lane >= distance) sum += below;
    }
    if (lane == warp_size - 1) warp_sums[warp] = sum;
    __syncthreads();
#pragma unroll
    for (int other = 0; other < route_warps; ++other) {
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

/// The whole block must call.
template <class GroupAt>
__device__ void list_spans(const SpanList& list, int groups, GroupAt group_at) {
  const Cut& cut = list.cut;
  if (cut.spans == 0) return;
  const auto spans_in = [&](int i) {
    return static_cast<int>(ceil_div(group_at(i).rows.size() * cut.terms, cut.tile_tokens));
  };
  const int used = scan(groups, spans_in, [&](int i, int next) {
    const Group group = group_at(i);
    const int64_t end = group.rows.end * cut.terms;
#pragma unroll 1
    for (int64_t first = group.rows.begin * cut.terms; first < end; first += cut.tile_tokens) {
      const auto count = static_cast<int>(min(end - first, int64_t{cut.tile_tokens}));
      list.spans[next++] = {first, count, group.number};
    }
  });
  for (int spare = used + thread_index(); spare < cut.spans; spare += route_threads) {
    list.spans[spare] = {};
  }
}

/// Calls `is_bad(i)` for each i below `count`, and returns the first for which it holds, or -1. The
/// whole block must call, and it has a barrier before those calls and after.
template <class IsBad>
__device__ int find_first(int count, IsBad is_bad) {
  auto& from_end = block_shared<int>();
  if (threadIdx.x == 0) from_end = 0;
  __syncthreads();
#pragma unroll 4
  for (int i = thread_index(); i < count; i += route_threads) {
    if (is_bad(i)) atomicMax(&from_end, count - i);
  }
  __syncthreads();
  return from_end > 0 ? count - from_end : -1;
}

__global__ void __launch_bounds__(route_threads)
    read_offsets(const __grid_constant__ OffsetsArgs args) {
  const auto least = [&](int i) { return i > 0 ? args.offsets[i - 1] : 0; };
  const int bad = find_first(args.groups + 1, [&](int i) {
    return args.offsets[i] < least(i) || args.offsets[i] >= args.finding.allowed.end;
  });
  if (bad >= 0 && threadIdx.x == 0 && args.report != nullptr) {
    report_to_host(args.report, args.finding, [&](IndexReport::Finding& finding) {
      finding.allowed.begin = least(bad);
      finding.position = bad;
      finding.value = args.offsets[bad];
    });
  }

  // The rows before the first group, and those after the last, count as groups too.
  const int groups = bad >= 0 ? 0 : args.groups;
  const auto boundary = [&](int i) -> int64_t {
    if (i < 0) return 0;
    if (i > groups || bad >= 0) return args.rows.size();
    return min(max(args.offsets[i], args.rows.begin), args.rows.end) - args.rows.begin;
  };
  list_spans(args.list, groups + 2, [&](int i) {
    return Group{{boundary(i - 1), boundary(i)}, i == 0 || i > groups ? Span::no_group : i - 1};
  });
}

/// A counting sort.
__device__ void sort_slots(const RouteArgs& args) {
  const Slots& slots = args.slots;
  const auto experts = static_cast<int>(slots.held.size());
  int* counters =
      experts <= shared_counters ? block_shared<int[shared_counters + 1]>() : args.counters;
  const auto index_of = [&](int slot) { return slots.index[slots.first() + slot]; };
  const auto add_to = [&](int64_t expert) {
    const bool is_held = expert >= slots.held.begin && expert < slots.held.end;
    return is_held ? atomicAdd(&counters[expert - slots.held.begin], 1) : -1;
  };

  for (int e = thread_index(); e <= experts; e += route_threads) counters[e] = 0;
  const int bad = find_first(slots.count(), [&](int slot) {
    const int64_t expert = index_of(slot);
    add_to(expert);
    return expert < 0 || expert >= args.finding.allowed.end;
  });
  if (bad >= 0 && threadIdx.x == 0) {
    report_to_host(args.report, args.finding, [&](IndexReport::Finding& finding) {
      finding.position = slots.first() + bad;
      finding.value = index_of(bad);
    });
  }

  // Each count becomes its expert's first row.
  scan(experts + 1, [&](int e) { return counters[e]; }, [&](int e, int row) { counters[e] = row; });
  const auto group_at = [&](int e) { return Group{{counters[e], counters[e + 1]}, e}; };
  list_spans(args.forward, experts, group_at);
  list_spans(args.backward, experts, group_at);

#pragma unroll 4
  for (int slot = thread_index(); slot < slots.count(); slot += route_threads) {
    const int row = add_to(index_of(slot));
    slots.row_of_slot[slot] = row;
    if (row >= 0) slots.token_of_row[row] = slot / slots.per_token;
  }
}

/// The two jobs share a launch because, with few tokens, one costs more than either.
__global__ void __launch_bounds__(route_threads) route(const __grid_constant__ RouteArgs args) {
  if (blockIdx.x == 0) return sort_slots(args);
  const auto [token, word] = divide(thread_number() - route_threads, args.slabs.row_words);
  if (token >= args.slots.tokens) return;
  const void* x = row_at<const void>(args.x.rows, args.slots.first_token + token);
  const auto value = [&](int64_t k) {
    return k < args.slabs.k ? load_float(x, args.x.dtype, k) : 0.0F;
  };
  const int64_t k = first_element(word);
  store_word(args.slabs, token, word, value(k), value(k + 4));
}

}  // namespace

Kernel<OffsetsArgs> offsets_kernel() { return entry<read_offsets>(); }
Kernel<RouteArgs> route_kernel() { return entry<route>(); }

}  // namespace tilewright::mx
