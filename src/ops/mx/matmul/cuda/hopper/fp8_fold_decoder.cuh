// Decodes the weights of the FP8 route, which multiplies on FP8 tensor cores.
//
// Block scales are *folded* into the e4m3 elements, relative to the largest scale of their row, and
// the epilogue applies that largest scale. A block's *drop* is how many binades its scale lies
// below the largest. A word of each row gives one step of 32 along K.
#pragma once

#include "ops/mx/matmul/cuda/hopper/stage_ring.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// Folded elements are multiplied by 2^6, the most that keeps e2m1's largest value, 6, within
/// e4m3's 448.
inline constexpr int fold_headroom = 6;

/// The greatest drop at which e4m3 holds a block exactly: the element 0.5 is then e4m3's least
/// subnormal. A block with a greater drop sends the product to the exact route, unless it is all
/// zeros.
inline constexpr int fold_depth = 14;

/// The eight e2m1 magnitudes as e4m3 codes, for a block with this drop.
__device__ inline uint2 fold_table(int drop) {
  const float unit = power_of_two(fold_headroom - drop);
  return {to_e4m3_pair(0, unit / 2) | (to_e4m3_pair(unit, 1.5F * unit) << 16),
          to_e4m3_pair(2 * unit, 3 * unit) | (to_e4m3_pair(4 * unit, 6 * unit) << 16)};
}

class FoldingDecoder {
 public:
  static constexpr int steps_per_octet = 1;

  /// `tables` holds `fold_table` for each drop up to `fold_depth`, in shared memory.
  __device__ FoldingDecoder(const HopperArgs& args, int first_row, uint32_t tables)
      : tables_(tables) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      largest_[r] = first_row + r < args.n ? args.fold_scales.of_weights[first_row + r] : 0;
    }
  }

  __device__ void set_scales(const uint32_t (&scales)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      load_shared(table_[r], tables_ + (8 * min(largest_[r] - scales[r], uint32_t{fold_depth})));
    }
  }

  template <int steps>
  __device__ void decode(uint32_t (&a)[steps][4], const uint32_t (&words)[2][4],
                         int first_octet) const {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      const uint32_t word = words[i % 2][first_octet + (i / 4)];
      const int half = i / 2 % 2;
      const uint32_t magnitudes =
          permute(table_[i % 2][0], table_[i % 2][1], masked_once<0x77777777>(word) >> (16 * half));
      const uint32_t signs = permute(word << 4, word, half == 1 ? 0x7362 : 0x5140);
      a[i / 4][i % 4] = magnitudes | (signs & 0x80808080);
    }
  }

  /// The factor by which the decoded weights of a row with this largest scale are too small.
  static __device__ float left_out(uint32_t largest) {
    return scale_value(largest) / (1 << fold_headroom);
  }

 private:
  uint32_t tables_;
  uint32_t largest_[2];
  uint32_t table_[2][2];
};

}  // namespace tilewright::mx::on_cuda::hopper
