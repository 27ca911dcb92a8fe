// The general passes. Dtypes and formulas are tested as they run, so that few kernels serve all.
#pragma once

#include "ops/scatter/cuda/mean_cuda_kernels.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter::on_cuda {

/// An arranged tensor whose rows have no gaps. One that is absent has no size.
struct Operand {
  cuda::Rows batches;
  int64_t stride = 0;  ///< In bytes, like `size`.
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

/// One kernel serves the three levels of the tree in turn.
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
  int team;
  Level level;
};

inline constexpr int64_t cell_bytes = sizeof(Cell<double>);

/// The dtype is that which terms are computed in.
cuda::Kernel<FoldArgs> fold_kernel(DType real);

/// A thread for each of `count` units, numbered as [batches, length, width].
struct Elements {
  Sizes sizes;
  const std::uint32_t* keys;
  cuda::Divisor length;
  cuda::Divisor width;
  int64_t count;
};

struct MapArgs {
  Elements elements;
  TermOperands terms;
  Operand out;
};

cuda::Kernel<MapArgs> map_kernel(DType real);

struct SpreadArgs {
  Elements elements;
  Operand source;
  Operand out;
};

cuda::Kernel<SpreadArgs> spread_kernel(int unit_bytes);

/// Here the elements are those of the segments.
struct PlaceArgs {
  Elements elements;
  Operand values;
  Operand arg;
  Operand out;
};

cuda::Kernel<PlaceArgs> place_kernel();

}  // namespace tilewright::scatter::on_cuda
