// The first launch of the expert block: it sorts the slots by expert, and may pack `x`.
#include "ops/mx/experts/cuda/route_slots.h"

#include "cuda/index_report.cuh"
#include "cuda/pack.cuh"
#include "ops/mx/experts/cuda/packed_words.cuh"
#include "ops/mx/matmul/cuda/list_bands.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// One block sorts the slots by expert with a counting sort, and lists their bands.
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

  for (int e = thread_index(); e <= experts; e += list_threads) counters[e] = 0;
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
  list_bands(args.gate_and_up, experts, group_at);
  list_bands(args.later, experts, group_at);

#pragma unroll 4
  for (int slot = thread_index(); slot < slots.count(); slot += list_threads) {
    const int row = add_to(index_of(slot));
    slots.row_of_slot[slot] = row;
    if (row >= 0) slots.token_of_row[row] = slot / slots.per_token;
  }
  for (int row = counters[experts] + thread_index(); row < args.rows; row += list_threads) {
    slots.token_of_row[row] = -1;
  }
}

/// Sorting and packing share a launch because, with few tokens, a launch costs more than either
/// job.
__global__ void __launch_bounds__(list_threads) route(const __grid_constant__ RouteArgs args) {
  allow_next_kernel();
  if (blockIdx.x == 0) return sort_slots(args);
  const auto [token, word] = divide(thread_number() - list_threads, args.panels.row_words);
  if (token >= args.slots.tokens) return;
  const void* x = row_at<const void>(args.x.rows, args.slots.first_token + token);
  const auto value = [&](int64_t k) {
    return k < args.panels.k ? load_float(x, args.x.dtype, k) : 0.0F;
  };
  const int64_t k = first_element(word);
  store_word(args.panels, token, word, value(k), value(k + 4));
}

}  // namespace

Kernel<RouteArgs> route_kernel() { return entry<route>(); }

}  // namespace tilewright::mx::on_cuda
