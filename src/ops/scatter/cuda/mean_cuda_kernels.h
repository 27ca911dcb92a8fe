#pragma once

#include "ops/scatter/cuda/index_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

inline constexpr int mean_threads = 256;
inline constexpr int rows_in_flight = 4;  ///< For each lane.

/// Elements of any dtype, so that neighbouring lanes add to neighbouring 16 bytes.
inline constexpr int atomic_pack = 4;

/// A sum that a float32 may not hold is kept divided by this, which exceeds any count of rows.
inline constexpr float large_unit = 0x1p32F;

/// A row is spread over `lanes` lanes, a pack each. One wider than a warp takes several tiles.
struct RowLayout {
  int64_t width;
  int lanes;
  cuda::Divisor tiles;
};

/// A row of `src` or `out` is a batch.
struct MeanOperands {
  Sizes sizes;
  RowLayout layout;
  cuda::Rows src;
  cuda::Rows out;
  int64_t src_stride;  ///< Along the scattered axis, in elements.
  int64_t out_stride;
  bool include_out;
  bool divide;  ///< Otherwise it is a sum.
};

/// Leaves and branches that lie inside one segment are summed first, in parallel. A segment then
/// adds fewer than 2 `tree_fan` rows, as few leaves, and its branches.
struct GatherArgs {
  MeanOperands operands;
  SortedEntries sorted;
  float* leaves;    ///< [copies, leaves, width]
  float* branches;  ///< [copies, branches, width]

  /// A node that is not finite has its sum this much further on, in units of `large_unit`.
  int64_t to_large_node;
  int team;
};

struct GatherKernels {
  cuda::Kernel<GatherArgs> leaves;
  cuda::Kernel<GatherArgs> branches;
  cuda::Kernel<GatherArgs> segments;
};

GatherKernels gather_kernels(DType dtype, cuda::Packing packing);

/// Everything that it points to in scratch memory starts as zero.
struct AtomicArgs {
  MeanOperands operands;
  CheckedIndex index;
  float* sums;           ///< [copies, keys, width]
  std::int32_t* counts;  ///< [keys]

  /// Like `sums`, in units of `large_unit`, for the values that could overflow those.
  float* large_sums;
  std::int32_t* any_large;
};

struct AtomicKernels {
  cuda::Kernel<AtomicArgs> add;
  cuda::Kernel<AtomicArgs> divide;  ///< It also reports what `add` found.
};

AtomicKernels atomic_kernels(DType dtype, int pack);

}  // namespace tilewright::scatter::on_cuda
