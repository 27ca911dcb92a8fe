// The interface of the GPU kernels for sums and means, which either sort the index or use atomics.
#pragma once

#include "ops/scatter/cuda/index_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

inline constexpr int mean_threads = 256;
inline constexpr int rows_in_flight = 4;  ///< The rows that a lane loads before adding any.

/// The elements that a lane adds atomically, whatever their dtype. Four float32 sums are 16 bytes,
/// so neighbouring lanes add to neighbouring memory.
inline constexpr int atomic_pack = 4;

/// A sum that could overflow a float32 is stored divided by this, which exceeds any count of rows.
inline constexpr float large_unit = 0x1p32F;

/// A row is spread over `lanes` lanes, with one pack each. A row of more packs than a warp has
/// lanes is cut into several tiles.
struct RowLayout {
  int64_t width;
  int lanes;
  cuda::Divisor tiles;
};

/// `src` and `out` give the start of each batch.
struct MeanOperands {
  Sizes sizes;
  RowLayout layout;
  cuda::Rows src;
  cuda::Rows out;
  int64_t src_stride;  ///< Along the scattered axis, in elements.
  int64_t out_stride;
  bool include_out;
  bool divide;  ///< True for a mean, and false for a sum.
};

/// The leaves and branches that lie inside one segment are summed first, in parallel. A segment
/// then adds its branches, and fewer than 2 * `tree_fan` each of leftover leaves and rows.
struct GatherArgs {
  MeanOperands operands;
  SortedEntries sorted;
  float* leaves;    ///< [copies, leaves, width]
  float* branches;  ///< [copies, branches, width]

  /// If a node's float32 sum is not finite, the sum divided by `large_unit` is stored this many
  /// floats after it.
  int64_t to_large_node;
  int team;
};

struct GatherKernels {
  cuda::Kernel<GatherArgs> leaves;
  cuda::Kernel<GatherArgs> branches;
  cuda::Kernel<GatherArgs> segments;
};

GatherKernels gather_kernels(DType dtype, cuda::Packing packing);

/// All the scratch memory that these arguments point to must start as zero.
struct AtomicArgs {
  MeanOperands operands;
  CheckedIndex index;
  float* sums;           ///< [copies, keys, width]
  std::int32_t* counts;  ///< [keys]

  /// Like `sums`, but divided by `large_unit`, for the values that could overflow `sums`.
  float* large_sums;
  std::int32_t* any_large;
};

struct AtomicKernels {
  cuda::Kernel<AtomicArgs> add;
  cuda::Kernel<AtomicArgs> divide;  ///< It also reports any bad entry that `add` found.
};

AtomicKernels atomic_kernels(DType dtype, int pack);

}  // namespace tilewright::scatter::on_cuda
