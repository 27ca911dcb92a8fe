// How products use the eight tile registers: two left operands, two right ones, and their four
// sums.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/mx/matmul/cpu/engine.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t tile_words = tile_rows * lanes;

// Each operand has two registers, starting at these numbers. The sums have registers 0 to 3.
inline constexpr int left_tile = 4;
inline constexpr int right_tile = 6;

constexpr int sum_tile(int left, int right) { return (2 * left) + right; }

/// Adds the product of one of the left operands and one of the right ones to their sums.
template <int left, int right>
TILEWRIGHT_INLINE void multiply_into() {
  multiply_tiles<sum_tile(left, right), left_tile + left, right_tile + right>();
}

/// Keeps the sums of `lefts` left operands times `rights` right operands in their registers.
template <int lefts, int rights>
class SumTiles {
 public:
  /// Loads the sums from memory if `adds` is true, and otherwise starts them at zero.
  TILEWRIGHT_INLINE SumTiles(float* first, int64_t stride, bool adds)
      : first_(first), stride_(stride) {
    for_each([&]<int tile>(float* sums) {
      adds ? load_tile_once<tile>(sums, stride * bytes_of<float>) : zero_tile<tile>();
    });
  }

  TILEWRIGHT_INLINE void store() const {
    for_each([&]<int tile>(float* sums) { store_tile<tile>(sums, stride_ * bytes_of<float>); });
  }

 private:
  template <class Visit>
  TILEWRIGHT_INLINE void for_each(Visit visit) const {
    [&]<int... i>(std::integer_sequence<int, i...>) {
      (visit.template operator()<sum_tile(i % lefts, i / lefts)>(
           first_ + (i % lefts * tile_rows * stride_) + (i / lefts * lanes)),
       ...);
    }(std::make_integer_sequence<int, lefts * rights>{});
  }

  float* first_;
  int64_t stride_;
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
