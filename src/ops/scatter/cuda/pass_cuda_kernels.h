// The interface of the GPU kernels for the general passes. The kernels test dtypes and formulas at
// run time, so that a few of them serve every operator.
#pragma once

#include "ops/scatter/cuda/mean_cuda_kernels.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter::on_cuda {

/// A tensor, arranged by the grouping, whose rows have no gaps within them. An absent operand has a
/// `size` of zero.
struct Operand {
  cuda::Rows batches;
  int64_t stride = 0;  ///< Bytes from one slice to the next.
  int size = 0;
  DType dtype = DType::float32;
};

struct TermOperands {
  Formula formula;
  Operand x;
  Operand w;
  Operand p;
  Operand q;
};

/// The same kernel is launched for each level of the tree in turn.
struct FoldArgs {
  enum class Level : std::uint8_t { leaves, branches, segments };

  Sizes sizes;
  RowLayout layout;
  SortedEntries sorted;
  TermOperands terms;
  Finish finish;
  Operand start;
  Operand factor;
  Operand out;
  Operand arg;
  void* nodes;  ///< Cells: [copies, leaves, width], then [copies, branches, width].
  int team;     ///< Lanes for each tile of a task at this level.
  Level level;
};

inline constexpr int64_t cell_bytes = sizeof(Cell<double>);

/// `real` is the dtype in which terms are computed. A lane takes `pack` columns. If that is not 1,
/// it is 16 bytes of x and of w, and whole aligned vectors of p, q and `out`, all of them floats.
cuda::Kernel<FoldArgs> fold_kernel(DType real, int pack);

/// The work of a kernel that has one thread for each of `count` items, numbered as [batches,
/// length, width].
struct Elements {
  Sizes sizes;
  const std::uint32_t* keys;
  cuda::Divisor length;
  cuda::Divisor width;
  int64_t count;
};

/// The rows that a thread of a map takes. They lie `elements.length` apart.
inline constexpr int map_rows = 2;

/// Here `elements` numbers the packs of a thread's first row. If there are no segments, p and q
/// must be absent.
struct MapArgs {
  Elements elements;
  TermOperands terms;
  Operand out;
};

/// The arguments are those of `fold_kernel`.
cuda::Kernel<MapArgs> map_kernel(DType real, int pack);

struct SpreadArgs {
  Elements elements;
  Operand source;
  Operand out;
};

cuda::Kernel<SpreadArgs> spread_kernel(int unit_bytes);

/// Here `elements` numbers the elements of the segments, and not those of the rows.
struct PlaceArgs {
  Elements elements;
  Operand values;
  Operand arg;
  Operand out;
};

cuda::Kernel<PlaceArgs> place_kernel();

}  // namespace tilewright::scatter::on_cuda
