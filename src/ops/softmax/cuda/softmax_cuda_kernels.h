// The arguments of the GPU kernels of softmax_grad_front and softmax_grad.
//
// A long sum is cut into `splits` *tiles*, each of which one block takes. An *item* is one pack of
// each input that a thread holds.
#pragma once

#include "cuda/rows.h"

namespace tilewright::softmax::on_cuda {

inline constexpr int max_tile_threads = 512;
inline constexpr int column_threads = 256;

// The numbers of items for which the row kernel is compiled. Only the fused pass has `most_items`.
inline constexpr int few_items = 2;
inline constexpr int usual_items = 4;
inline constexpr int most_items = 8;

/// How the row kernel moves a row. The first three give the same bits.
enum class Access : std::uint8_t {
  aligned,  ///< 16 bytes at once, in rows that are whole aligned packs.
  peeled,   ///< 16 bytes at once, in rows that are not whole packs. See peeling.h.
  loose,    ///< A pack's elements one by one, at any alignment.
  single,   ///< `usual_items` packs of one element, in rows that are too short to peel.
};

enum class Pass : std::uint8_t {
  dot,    ///< Writes each tile's sum to row `sum * splits + split` of `sums`.
  fused,  ///< Writes the gradient. The tiles of a sum form a cluster.
  apply,  ///< Writes the gradient, given the rows of `sums`.
};

/// Row r of each operand is where sum r starts.
struct TileArgs {
  cuda::Rows dy;
  cuda::Rows y;
  cuda::Rows dx;
  cuda::Rows sums;
  int64_t count;
  int64_t length;
  unsigned splits;
};

cuda::Kernel<TileArgs> row_kernel(DType dtype, Access access, int items, Pass pass);

struct ColumnArgs {
  TileArgs tiles;
  int64_t dy_stride;  ///< Along the sum, in elements.
  int64_t y_stride;
  int64_t dx_stride;
  int items;
  Pass pass;
};

cuda::Kernel<ColumnArgs> column_kernel(DType dtype);

struct MergeArgs {
  const float* tile_sums;
  cuda::Rows sums;
  int64_t count;
  unsigned splits;
};

cuda::Kernel<MergeArgs> merge_kernel();

}  // namespace tilewright::softmax::on_cuda
