// Decodes stored weights, exactly, to the pairs of bfloat16 that tensor cores take. The caller
// applies any tensor scale.
//
// We move an element's fields to the bottom of bfloat16's exponent range, where its subnormals line
// up with bfloat16's and need no special case. Two such *tiny* values fill a word. They are too
// small by a factor of 2^(127 - bias). That factor times the block's scale may overflow one
// bfloat16, so it is applied as two factors.
#pragma once

#include "ops/mx/format/cuda/codes.cuh"
#include "ops/mx/format/cuda/runs.h"

namespace tilewright::mx::on_cuda {

/// The FP8 elements in bytes 1 and 3 of a word, times 2^(bias - 127).
template <MXFormat format>
__device__ uint32_t tiny_bytes(uint32_t bytes) {
  using E = Element<format>;
  static_assert(E::bits == 8);
  const uint32_t magnitudes = bytes & 0x7F007F00;
  const uint32_t special = (magnitudes + ((0x7F - E::max_code) * 0x01000100)) & 0x80008000;
  return (bytes & 0x80008000) | (magnitudes >> (E::mantissa_bits + 1)) | (special - (special >> 8));
}

/// Elements i and i + 4 of an octet, times 2^(bias - 127).
template <MXFormat format>
__device__ uint32_t tiny_pair(const uint32_t* octet, int i) {
  if constexpr (Element<format>::bits == 4) {
    // One select spreads both nibbles of a byte, so a whole word takes 11 instructions.
    static_assert(Element<format>::mantissa_bits == 1 && Element<format>::max_code == 7);
    constexpr uint32_t signs = 0x88008800;
    const uint32_t word = octet[0];
    const uint32_t spread = i < 2 ? cuda::select_bits<signs>(word << 8, word << 2)
                                  : cuda::select_bits<signs>(word, word >> 6);
    return (i % 2 == 1 ? spread : spread << 4) & 0x81C081C0;
  } else {
    return tiny_bytes<format>(cuda::permute(octet[0], octet[1], 0x4400 + (0x1111 * i)));
  }
}

/// Both halves are 2^(field - 127).
constexpr uint32_t pair_with_exponent(uint32_t field) { return field * 0x00800080; }

/// The low half of one word beside the low half of another.
__device__ inline uint32_t low_halves(uint32_t low, uint32_t high) {
  return cuda::permute(low, high, 0x5410);
}

__device__ inline uint32_t high_halves(uint32_t low, uint32_t high) {
  return cuda::permute(low, high, 0x7632);
}

/// The two factors that multiply a tiny pair, one after the other.
struct ScaleFactors {
  uint32_t first;
  uint32_t second;
};

/// Turns scale bytes into factors, with a specialisation for each type of scale. An object holds
/// the scales of one run in each of two rows. The static `of_two` serves a pair whose two halves
/// have different scales. `left_out` is the factor that an object leaves for the caller to apply.
template <MXFormat format, ScaleType = describe(format).scale>
class RunScales;

/// The second factor is 1 unless a scale is huge or NaN, so it is usually skipped.
template <MXFormat format>
class RunScales<format, ScaleType::e8m0> {
 public:
  static constexpr float left_out = 1;

  /// Up to this scale, one bfloat16 holds the whole factor 2^(127 - bias) * 2^(scale - 127).
  static constexpr uint32_t largest_plain_scale = 127 + Element<format>::bias;

  static __device__ ScaleFactors of_two(uint32_t low, uint32_t high) {
    return {low_halves(first_factor(low), first_factor(high)),
            low_halves(second_factor(low), second_factor(high))};
  }

  __device__ void set(const uint32_t (&scales)[2]) {
    scales_[0] = scales[0];
    scales_[1] = scales[1];
    any_large_ = __any_sync(cuda::all_lanes, max(scales[0], scales[1]) > largest_plain_scale);
  }

  __device__ uint32_t first(int row, int /*octet*/) const { return first_factor(scales_[row]); }

  template <int steps>
  __device__ void finish(uint32_t (&a)[steps][4]) const {
    // Warps can differ here, so no wgmma may go inside this branch.
    if (__builtin_expect(any_large_, false)) {
#pragma unroll
      for (int i = 0; i < 4 * steps; ++i) {
        a[i / 4][i % 4] =
            cuda::multiply_bfloat16_pairs(a[i / 4][i % 4], second_factor(scales_[i % 2]));
      }
    }
  }

 private:
  static_assert(Run<format>::blocks == 1);
  static constexpr int bias = Element<format>::bias;

  static __device__ uint32_t first_factor(uint32_t scale) {
    return pair_with_exponent(min(scale, largest_plain_scale) + (127 - bias));
  }

  static __device__ uint32_t second_factor(uint32_t scale) {
    if (scale == nan_scale) return 0x7FC07FC0;
    return pair_with_exponent(max(scale, largest_plain_scale) - bias);
  }

  uint32_t scales_[2];
  bool any_large_;
};

/// The second factor is the same for every scale, so a product can apply it to its sums instead.
template <MXFormat format>
class RunScales<format, ScaleType::e4m3> {
  /// The first factor is the scale times 2^lift, the largest power of two under which the greatest
  /// scale, 448, stays finite.
  static constexpr int lift = 127 - Element<MXFormat::e4m3>::max_exponent;
  static constexpr int second_exponent = 127 - Element<format>::bias - lift;

 public:
  static constexpr float left_out = 1 << second_exponent;

  static __device__ ScaleFactors of_two(uint32_t low, uint32_t high) {
    return {first_factors(cuda::permute(low, high, 0x4400)),
            pair_with_exponent(127 + second_exponent)};
  }

  __device__ void set(const uint32_t (&scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors_[row] = first_factors(cuda::permute(scales[row], 0, 0x1100));
    }
  }

  __device__ uint32_t first(int row, int octet) const {
    const uint32_t both = factors_[row];
    return octet * octet_size < Run<format>::block_size ? low_halves(both, both)
                                                        : high_halves(both, both);
  }

  template <int steps>
  __device__ void finish(uint32_t (& /*a*/)[steps][4]) const {}

 private:
  static_assert(Run<format>::blocks == 2);

  /// Returns the first factors of the scales in bytes 1 and 3.
  static __device__ uint32_t first_factors(uint32_t bytes) {
    constexpr uint32_t from_tiny = pair_with_exponent(127 + 127 - Element<MXFormat::e4m3>::bias);
    constexpr uint32_t lifting = pair_with_exponent(127 + lift);
    const uint32_t tiny = tiny_bytes<MXFormat::e4m3>(bytes);
    return cuda::multiply_bfloat16_pairs(cuda::multiply_bfloat16_pairs(tiny, from_tiny), lifting);
  }

  uint32_t factors_[2];  ///< A row's word holds the factors of its two blocks.
};

/// Makes the A operand of a product that sums along K.
///
/// A thread holds two rows, and lane t of a quad holds run t of a chunk. Each octet of a run gives
/// two steps of 16 along K, with elements i and i + 4 side by side. K is therefore visited out of
/// order, and pack_activations.cu stores the activations in the same order.
template <MXFormat format>
class ExactDecoder {
 public:
  static constexpr int steps_per_octet = 2;

  /// The decoded weights are too small by this power of two, which the caller's sums must make up.
  static constexpr float left_out = RunScales<format>::left_out;

  /// Each word holds the scale bytes of one row's run, starting from its lowest byte. The whole
  /// warp must call.
  __device__ void set_scales(const uint32_t (&scales)[2]) { scales_.set(scales); }

  template <int steps>
  __device__ void decode(uint32_t (&a)[steps][4], const uint32_t (&words)[2][Run<format>::words],
                         int first_octet) const {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      const int row = i % 2;
      const int octet = first_octet + (i / 8);
      const uint32_t pair =
          tiny_pair<format>(&words[row][octet * Run<format>::octet_words], i / 2 % 4);
      a[i / 4][i % 4] = cuda::multiply_bfloat16_pairs(pair, scales_.first(row, octet));
    }
    scales_.finish(a);
  }

 private:
  RunScales<format> scales_;
};

}  // namespace tilewright::mx::on_cuda
