// What one multiplying thread holds of a tile.
#pragma once

#include "ops/mx/matmul/cuda/hopper/work_order.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// A thread has two rows. They are neighbours, so that its results can be stored together. In a
/// gated tile they are the same row of gate and of up, so that it can apply the activation on its
/// own. Either way, row r comes from `HopperArgs::weights[r]`.
template <class T>
struct Fragment {
  static constexpr int octets = T::tokens / 8;

  bool is_gated;
  int k_group;
  int pair;       ///< Which of the tile's pairs of rows.
  int quad_lane;  ///< The thread's tokens are 8 * octet + 2 * quad_lane, and the next.
  float sums[4 * octets] = {};

  /// Pairs are dealt to quads so that the two rows which a quarter of a warp reads at once fall in
  /// different halves of the swizzle.
  __device__ Fragment(const HopperArgs& args, int warp, int lane)
      : is_gated(T::is_gated(args)), k_group(warp / (4 * T::row_groups)), quad_lane(lane % 4) {
    const int quad = lane / 4;
    const int place =
        is_gated ? (quad / 2) ^ (quad % 2 * 5) : (quad & 4) | (quad & 1) << 1 | (quad & 2) >> 1;
    pair = (warp % (4 * T::row_groups) * 8) + place;
  }

  __device__ int row_in_stage(int r) const {
    return is_gated ? (r * T::rows / 2) + pair : (2 * pair) + r;
  }

  __device__ int row_in_matrix(const Work& work, int r) const {
    return work.row + (is_gated ? pair : (2 * pair) + r);
  }
};

}  // namespace tilewright::mx::on_cuda::hopper
