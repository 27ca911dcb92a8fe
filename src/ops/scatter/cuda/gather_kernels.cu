// Deterministic sums and means over a sorted index. Three kernels sum the leaves, the branches and
// then the segments of the tree that thread_team.cuh describes.
#include "ops/scatter/cuda/mean_arithmetic.cuh"
#include "ops/scatter/cuda/thread_team.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

/// The most blocks on one multiprocessor that still leave registers for `rows_in_flight` loads.
template <class P>
constexpr int resident_blocks = P::size == 8 ? 4 : 5;

/// A team's running sums. The rows in flight are added in float32 and those sums in float64, so
/// that a long segment does not accumulate rounding error. If a float32 sum is not finite, its few
/// terms are read again and added in float64.
template <int pack>
class Adders : public Team {
 public:
  double sums[pack] = {};

  __device__ Adders(const GatherArgs& args, int64_t tasks, int size)
      : Team(args.operands.layout, pack, tasks, size),
        operands_(args.operands),
        to_large_node_(args.to_large_node),
        size_(size) {}

  __device__ bool exists() const { return copy < operands_.sizes.copies; }

  /// Adds the rows order[begin..end) of the batch that `key` belongs to.
  template <class P>
  __device__ void add_rows(uint32_t key, const int* order, uint32_t begin, uint32_t end) {
    using T = typename P::Element;
    if (!has_columns() || begin >= end) return;
    const T* src = row_at<const T>(operands_.src, batch_of(operands_.sizes, copy, key)) + col;
#pragma unroll 1
    for (uint32_t at = begin + slot; at < end; at += rows_in_flight * slots) {
      int rows[rows_in_flight];
      P packs[rows_in_flight] = {};
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        rows[k] = __ldg(order + min(at + (k * slots), end - 1));
      }
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        if (at + (k * slots) < end) packs[k] = P::load(src + (rows[k] * operands_.src_stride));
      }
      if (try_to_add(packs)) continue;
#pragma unroll 1
      for (uint32_t own = at; own < min(at + (rows_in_flight * slots), end); own += slots) {
        float values[pack];
        P::load(src + (order[own] * operands_.src_stride)).unpack(values);
#pragma unroll
        for (int e = 0; e < pack; ++e) sums[e] += values[e];
      }
    }
  }

  /// Adds the sums of the nodes [begin, end), at a level of the tree that has `count` nodes for
  /// each copy.
  __device__ void add_nodes(const float* nodes, int64_t count, uint32_t begin, uint32_t end) {
    if (!has_columns()) return;
    constexpr int batch = pack == 8 ? rows_in_flight / 2 : rows_in_flight;
#pragma unroll 1
    for (uint32_t at = begin + slot; at < end; at += batch * slots) {
      Node loaded[batch] = {};
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        const uint32_t node = at + (k * slots);
        if (node < end) loaded[k] = *reinterpret_cast<const Node*>(nodes + offset(count, node));
      }
      if (try_to_add(loaded)) continue;
#pragma unroll 1
      for (uint32_t node = at; node < min(at + (batch * slots), end); node += slots) {
        const float* values = nodes + offset(count, node);
#pragma unroll
        for (int e = 0; e < pack; ++e) {
          sums[e] +=
              isfinite(values[e]) ? values[e] : double{values[to_large_node_ + e]} * large_unit;
        }
      }
    }
  }

  /// Adds up the sums of the team's slots. The whole warp must call this. Returns whether this lane
  /// should write the result.
  __device__ bool reduce() {
    for (int bit = operands_.layout.lanes; bit < size_; bit *= 2) {
#pragma unroll
      for (double& sum : sums) sum += __shfl_xor_sync(all_lanes, sum, bit);
    }
    return slot == 0 && has_columns();
  }

  __device__ void store_node(float* nodes, int64_t count) const {
    float* own = nodes + offset(count, task);
    Node node;
#pragma unroll
    for (int e = 0; e < pack; ++e) {
      node.values[e] = static_cast<float>(sums[e]);
      if (!isfinite(node.values[e]))
        own[to_large_node_ + e] = static_cast<float>(sums[e] / large_unit);
    }
    *reinterpret_cast<Node*>(own) = node;
  }

 private:
  struct alignas(pack == 1 ? 4 : vector_bytes) Node {
    float values[pack];

    __device__ void unpack(float (&to)[pack]) const { memcpy(to, values, sizeof values); }
  };

  /// Adds the packs in float32, and adds the result to `sums`. If the result is not finite, it
  /// leaves `sums` alone and returns false.
  template <class Packed, int count>
  __device__ bool try_to_add(const Packed (&packs)[count]) {
    float total[pack];
    packs[0].unpack(total);
#pragma unroll
    for (int k = 1; k < count; ++k) {
      float values[pack];
      packs[k].unpack(values);
#pragma unroll
      for (int e = 0; e < pack; ++e) total[e] += values[e];
    }
    float zero_or_nan = 0;
#pragma unroll
    for (const float sum : total) zero_or_nan = fmaf(sum, 0, zero_or_nan);
    if (zero_or_nan != 0) return false;
#pragma unroll
    for (int e = 0; e < pack; ++e) sums[e] += total[e];
    return true;
  }

  __device__ bool has_columns() const { return col < operands_.layout.width; }

  __device__ int64_t offset(int64_t count, uint32_t node) const {
    return node_offset(operands_.layout, count, node);
  }

  const MeanOperands& operands_;
  const int64_t& to_large_node_;
  int size_;
};

template <class P>
__global__ void __launch_bounds__(mean_threads, resident_blocks<P>)
    sum_leaves(const __grid_constant__ GatherArgs args) {
  const int64_t leaves = args.operands.sizes.leaves();
  Adders<P::size> team(args, leaves, warp_size);
  const int owner = team.exists() ? args.sorted.owners[team.task] : -1;
  if (owner < 0) return;
  team.template add_rows<P>(owner, args.sorted.order, team.task * tree_fan,
                            (team.task + 1) * tree_fan);
  if (team.reduce()) team.store_node(args.leaves, leaves);
}

template <int pack>
__global__ void __launch_bounds__(mean_threads, 4)
    sum_branches(const __grid_constant__ GatherArgs args) {
  const Sizes& sizes = args.operands.sizes;
  Adders<pack> team(args, sizes.branches(), warp_size);
  const uint32_t first = team.task * tree_fan;
  if (!team.exists() || branch_owner(args.sorted, team.task) < 0) return;
  team.add_nodes(args.leaves, sizes.leaves(), first, first + tree_fan);
  if (team.reduce()) team.store_node(args.branches, sizes.branches());
}

template <class P>
__global__ void __launch_bounds__(mean_threads, resident_blocks<P>)
    sum_segments(const __grid_constant__ GatherArgs args) {
  const Sizes& sizes = args.operands.sizes;
  Adders<P::size> team(args, sizes.keys(), args.team);
  const uint32_t key = team.task;
  const uint32_t begin = team.exists() ? args.sorted.offsets[key] : 0;
  const uint32_t end = team.exists() ? args.sorted.offsets[key + 1] : 0;

  cover(
      begin, end,
      [&](uint32_t from, uint32_t to) {
        team.template add_rows<P>(key, args.sorted.order, from, to);
      },
      [&](uint32_t from, uint32_t to) { team.add_nodes(args.leaves, sizes.leaves(), from, to); },
      [&](uint32_t from, uint32_t to) {
        team.add_nodes(args.branches, sizes.branches(), from, to);
      });
  if (team.reduce() && team.exists()) {
    write_mean<P>(args.operands, team.copy, key, team.col, team.sums, end - begin);
  }
}

}  // namespace

GatherKernels gather_kernels(DType dtype, Packing packing) {
  return with_pack(dtype, packing, [&]<class P>() {
    return GatherKernels{entry<sum_leaves<P>>(), entry<sum_branches<P::size>>(),
                         entry<sum_segments<P>>()};
  });
}

}  // namespace tilewright::scatter::on_cuda
