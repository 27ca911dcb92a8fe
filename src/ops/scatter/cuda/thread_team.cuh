// How lanes share the segments of a sorted index, for any reduction. Long segments are cut along a
// fixed tree, so the grouping of rows depends only on the shape and the index. The tree's *nodes*
// are leaves and branches (see `tree_fan`), and a *task* is to reduce one node or one segment.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/scatter/cuda/mean_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

/// A *team* of `size` lanes takes one tile of columns for one task. It reads `slots` rows side by
/// side, and this lane works on the row numbered `slot`.
struct Team {
  int64_t copy;
  std::uint32_t task;
  int64_t col;
  std::uint32_t slot;
  std::uint32_t slots;

  __device__ Team(const RowLayout& layout, int pack, int64_t tasks, int size) {
    const auto [job, tile] = cuda::divide(cuda::thread_number() >> (__ffs(size) - 1), layout.tiles);
    copy = job < tasks ? 0 : job / tasks;
    task = static_cast<std::uint32_t>(job - (copy * tasks));
    col = ((tile * layout.lanes) + (threadIdx.x & (layout.lanes - 1))) * pack;
    slot = (threadIdx.x & (size - 1)) >> (__ffs(layout.lanes) - 1);
    slots = size >> (__ffs(layout.lanes) - 1);
  }

  /// The offset of this lane's column in a node, at a level of the tree that has `count` nodes for
  /// each copy.
  __device__ int64_t node_offset(const RowLayout& layout, int64_t count, std::uint32_t node) const {
    return (((copy * count) + node) * layout.width) + col;
  }
};

/// The key that all the rows of a branch share, or -1 if they differ.
__device__ inline int branch_owner(const SortedEntries& sorted, std::uint32_t branch) {
  const int owner = sorted.owners[branch * tree_fan];
  return owner == sorted.owners[((branch + 1) * tree_fan) - 1] ? owner : -1;
}

/// The nodes of the next level up whose children all lie in [first_child, end_child).
struct Parents {
  std::uint32_t begin;
  std::uint32_t end;

  __device__ Parents(std::uint32_t first_child, std::uint32_t end_child)
      : begin((first_child + tree_fan - 1) / tree_fan), end(end_child / tree_fan) {}

  __device__ bool any() const { return begin < end; }
};

/// Covers the positions [begin, end) with ranges of rows, leaves and branches.
template <class OfRows, class OfLeaves, class OfBranches>
__device__ void cover(std::uint32_t begin, std::uint32_t end, OfRows add_rows, OfLeaves add_leaves,
                      OfBranches add_branches) {
  const Parents leaves(begin, end);
  add_rows(begin, leaves.any() ? leaves.begin * tree_fan : end);
  if (!leaves.any()) return;
  add_rows(leaves.end * tree_fan, end);
  const Parents branches(leaves.begin, leaves.end);
  add_leaves(leaves.begin, branches.any() ? branches.begin * tree_fan : leaves.end);
  if (!branches.any()) return;
  add_leaves(branches.end * tree_fan, leaves.end);
  add_branches(branches.begin, branches.end);
}

}  // namespace tilewright::scatter::on_cuda
