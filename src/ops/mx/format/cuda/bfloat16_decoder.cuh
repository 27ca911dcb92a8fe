// Packed weights to a tensor core's bfloat16 A operand, exactly.
//
// A thread holds two rows, and lane t of a quad holds block t of a chunk. Each octet of a block
// gives two steps of 16 along K, with elements i and i + 4 side by side. That visits K in an order
// of its own, and pack_activations.cu stores the activations in the same one.
#pragma once

#include "ops/mx/format/cuda/codes.cuh"

namespace tilewright::mx::gpu {

template <MXFormat format>
class ExactDecoder {
  using E = Element<format>;

 public:
  static constexpr int block_words = E::bits;
  static constexpr int steps_per_octet = 2;

  /// The whole warp must call.
  __device__ void set_scales(const uint32_t (&scales)[2]) {
    scales_[0] = scales[0];
    scales_[1] = scales[1];
    any_large_ = __any_sync(cuda::all_lanes, max(scales[0], scales[1]) > largest_plain_scale);
  }

  template <int steps>
  __device__ void decode(uint32_t (&a)[steps][4], const uint32_t (&words)[2][block_words],
                         int first_octet) const {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      const uint32_t pair = tiny_pair(words[i % 2], first_octet + (i / 8), i / 2 % 4);
      a[i / 4][i % 4] = cuda::multiply_bfloat16_pairs(pair, first_factor(scales_[i % 2]));
    }
    // Large scales are rare. Warps can differ here, so no wgmma may go inside this branch.
    if (__builtin_expect(any_large_, false)) {
#pragma unroll
      for (int i = 0; i < 4 * steps; ++i) {
        a[i / 4][i % 4] =
            cuda::multiply_bfloat16_pairs(a[i / 4][i % 4], second_factor(scales_[i % 2]));
      }
    }
  }

 private:
  /// A tiny pair is multiplied by 2^(127 - bias) * 2^(scale - 127), which bfloat16 holds up to
  /// here.
  static constexpr uint32_t largest_plain_scale = 127 + E::bias;
  static constexpr uint32_t exponent_ones = 0x00800080;

  static __device__ uint32_t first_factor(uint32_t scale) {
    return (min(scale, largest_plain_scale) + (127 - E::bias)) * exponent_ones;
  }

  /// What the first leaves out: 1 for a plain scale.
  static __device__ uint32_t second_factor(uint32_t scale) {
    if (scale == nan_scale) return 0x7FC07FC0;
    return (max(scale, largest_plain_scale) - E::bias) * exponent_ones;
  }

  /// Elements i and i + 4 of an octet, times 2^(bias - 127). Their fields go where bfloat16's
  /// lowest exponents lie, so subnormals need no case of their own.
  static __device__ uint32_t tiny_pair(const uint32_t (&words)[block_words], int octet, int i) {
    if constexpr (format == MXFormat::e2m1) {
      // One select spreads both nibbles of a byte, so a whole word takes 11 instructions.
      constexpr uint32_t signs = 0x88008800;
      const uint32_t word = words[octet];
      const uint32_t spread = i < 2 ? cuda::select_bits<signs>(word << 8, word << 2)
                                    : cuda::select_bits<signs>(word, word >> 6);
      return (i % 2 == 1 ? spread : spread << 4) & 0x81C081C0;
    } else {
      const uint32_t bytes =
          cuda::permute(words[2 * octet], words[(2 * octet) + 1], 0x4400 + (0x1111 * i));
      const uint32_t magnitudes = bytes & 0x7F007F00;
      const uint32_t special = (magnitudes + ((0x7F - E::max_code) * 0x01000100)) & 0x80008000;
      return (bytes & 0x80008000) | (magnitudes >> (E::mantissa_bits + 1)) |
             (special - (special >> 8));
    }
  }

  uint32_t scales_[2];
  bool any_large_;
};

}  // namespace tilewright::mx::gpu
