// Matrix products with float32's accuracy on AMX, which multiplies only bfloat16.
//
// A value is split into *terms*: bfloat16 values that add up to it exactly, each at most 2^-8 of
// the one before. A float32 has three terms and a float16 has two. Term i of one operand is
// multiplied by term j of the other only if i + j < 3. The omitted pairs come to at most 2^-23 of
// the product, and there are none if either operand is bfloat16.
//
// The *depth* is the axis that a product sums over, and a *step* is 32 positions along it. A packed
// operand has a TilePair for each term of each step. A word pairs depths k and k + 16, because that
// needs no shuffle.
#pragma once

#include "cpu/simd/transpose.h"
#include "ops/mhc/pre/cpu/pre_amx_kernels.h"
#include "ops/mhc/pre/cpu/row_fetcher.h"

namespace TILEWRIGHT_SIMD_NAMESPACE::split_product {

using mhc::amx_side;
using mhc::on_cpu::max_terms;
using mhc::on_cpu::TilePair;

static_assert(amx_side == pack_size && amx_side == 2 * tile_rows);

template <class T>
inline constexpr int64_t terms_of = std::is_same_v<T, BFloat16> ? 1
                                    : std::is_same_v<T, Half>   ? 2
                                                                : max_terms;

// ---- Which values tiles may multiply

/// The least magnitude other than zero, and the greatest. The greatest is NaN if any value is NaN.
struct Magnitudes {
  float least;  ///< Infinite if all values are zero.
  float greatest;
};

/// Tiles flush subnormal terms and sums to zero, and the terms of an infinity add up to NaN.
/// Operands that pass this test suffer from neither. All others must be multiplied on vectors.
TILEWRIGHT_INLINE bool tiles_may_multiply(Magnitudes a, Magnitudes b) {
  // From 2^-103 on, even a float32's last bit is normal. Below 2^127, no term rounds up to Inf.
  const auto splits = [](Magnitudes m) { return m.least >= 0x1p-103F && m.greatest < 0x1p127F; };
  // Flushing loses under 2^-126 at each addition, which is nothing beside a product of 2^-96.
  return splits(a) && splits(b) && double{a.least} * b.least >= 0x1p-96 &&
         double{a.greatest} * b.greatest <= 0x1p112;
}

/// Loads values of type T, and keeps track of their magnitudes.
template <class T>
class WatchedLoads {
 public:
  template <Order order = Order::natural, class Count = Whole>
  TILEWRIGHT_INLINE Pack load(const T* from, Count count = {}) {
    const Pack values = simd::load<order>(from, count);
    if constexpr (std::is_same_v<T, float>) {
      watch(as<U32>(values.low));
      watch(as<U32>(values.high));
    } else {
      watch(as<U16>(load_bytes(from, count_of(count) * bytes_of<T>)));
    }
    return values;
  }

  TILEWRIGHT_INLINE Magnitudes magnitudes() const {
    const auto [least_low, least_high] = as_float_bits(below_least_ + 1);
    const auto [greatest_low, greatest_high] = as_float_bits(greatest_);
    const U32 below_least =
        across_lanes(min(least_low - 1, least_high - 1), [](U32 a, U32 b) { return min(a, b); });
    const U32 greatest =
        across_lanes(max(greatest_low, greatest_high), [](U32 a, U32 b) { return max(a, b); });
    return {greatest[0] == 0 ? __builtin_inff() : as<float>(below_least[0] + 1),
            as<float>(greatest[0])};
  }

 private:
  using Bits = std::conditional_t<std::is_same_v<T, float>, U32, U16>;

  // Without their signs, floats sort as their bits do. Subtracting 1 wraps zero around to the
  // greatest integer, so that the minimum ignores it.
  TILEWRIGHT_INLINE void watch(Bits bits) {
    const Bits magnitude = bits & (~Bits{} >> 1);
    below_least_ = min(below_least_, magnitude - 1);
    greatest_ = max(greatest_, magnitude);
  }

  TILEWRIGHT_INLINE static std::array<U32, 2> as_float_bits(Bits bits) {
    if constexpr (std::is_same_v<T, float>) {
      return {bits, bits};
    } else {
      const Pack values =
          std::is_same_v<T, Half> ? widen_halves(bits) : widen_bfloats<Order::any>(bits);
      return {as<U32>(values.low), as<U32>(values.high)};
    }
  }

  Bits below_least_ = ~Bits{};
  Bits greatest_{};
};

// ---- Packing

/// Splits `values` into terms, and writes one row of each term. A word holds one lane of
/// `values.low` and the same lane of `values.high`.
template <int64_t terms>
TILEWRIGHT_INLINE void put_row(TilePair* step, int64_t row, Pack values) {
  const auto nearest_bfloat = [](F32 value) {
    return as<F32>((as<U32>(value) + 0x8000) & 0xffff0000);
  };
  TILEWRIGHT_UNROLL
  for (int64_t i = 0; i < terms; ++i) {
    const Pack term =  // what remains for the last term is a bfloat16 already
        i + 1 < terms ? Pack{nearest_bfloat(values.low), nearest_bfloat(values.high)} : values;
    store_vector(step[i].rows[row], (as<U32>(term.low) >> 16) | (as<U32>(term.high) & 0xffff0000));
    values = values - term;
  }
}

/// Packs a step of a left operand. `row(m)` gives the 32 depths of row m.
template <int64_t terms, class Row>
TILEWRIGHT_INLINE void pack_left(TilePair* step, Row row) {
  for (int64_t m = 0; m < amx_side; ++m) put_row<terms>(step, m, row(m));
}

/// Packs 32 columns of a right operand at depths k and k + 16.
template <int64_t terms>
TILEWRIGHT_INLINE void put_depths(TilePair* step, int64_t k, Pack first, Pack second) {
  put_row<terms>(step, k, {first.low, second.low});
  put_row<terms>(step, k + tile_rows, {first.high, second.high});
}

/// Packs a step of a right operand. `row(k)` gives the 32 columns at depth k.
template <int64_t terms, class Row>
TILEWRIGHT_INLINE void pack_right(TilePair* step, Row row) {
  for (int64_t k = 0; k < tile_rows; ++k) put_depths<terms>(step, k, row(k), row(k + tile_rows));
}

/// The transpose of 32 by 32 floats. `column(i)` has one lane for each row of the original.
class Transposed {
 public:
  template <class Row>
  TILEWRIGHT_INLINE explicit Transposed(Row row) {
    for (int64_t i = 0; i < amx_side; ++i) {
      const Pack values = row(i);
      quarters_[0][i / lanes][i % lanes] = values.low;
      quarters_[1][i / lanes][i % lanes] = values.high;
    }
    for (auto& half : quarters_) {
      for (Quarter& quarter : half) transpose_square(quarter);
    }
  }

  TILEWRIGHT_INLINE Pack column(int64_t i) const {
    return {quarters_[i / lanes][0][i % lanes], quarters_[i / lanes][1][i % lanes]};
  }

 private:
  using Quarter = F32[lanes];

  Quarter quarters_[2][2];
};

// ---- Multiplying

/// How many pairs of terms a step multiplies, if one operand is float32 and the other is T.
template <class T>
inline constexpr int64_t term_pairs = terms_of<T> * ((2 * max_terms) + 1 - terms_of<T>) / 2;

/// Multiplies two packed operands into 32 by 32 `sums`, whose rows are `stride` floats apart. It
/// calls `fetcher.step()` after each pair of terms, whose four multiplications take 64 cycles.
template <int64_t left_terms, int64_t right_terms>
[[gnu::noinline]] void multiply_terms(const TilePair* left, const TilePair* right, int64_t steps,
                                      float* sums, int64_t stride, RowFetcher& fetcher) {
  // With a single left term, each right tile is used once, and should not evict the left tiles from
  // the L1 cache.
  constexpr bool right_is_used_once = left_terms == 1;
  zero_tile<0>();
  zero_tile<1>();
  zero_tile<2>();
  zero_tile<3>();
  for (int64_t step = 0; step < steps; ++step, left += left_terms, right += right_terms) {
    for (int64_t i = left_terms - 1; i >= 0; --i) {  // small terms first, to round less
      load_tile<4>(left[i].rows[0]);
      load_tile<5>(left[i].rows[tile_rows]);
      for (int64_t j = min(right_terms, max_terms - i) - 1; j >= 0; --j) {
        const auto& rows = right[j].rows;
        right_is_used_once ? load_tile_once<6>(rows[0]) : load_tile<6>(rows[0]);
        multiply_tiles<0, 4, 6>();
        multiply_tiles<2, 5, 6>();
        right_is_used_once ? load_tile_once<7>(rows[tile_rows]) : load_tile<7>(rows[tile_rows]);
        multiply_tiles<1, 4, 7>();
        multiply_tiles<3, 5, 7>();
        fetcher.step();
      }
    }
  }
  const int64_t stride_bytes = stride * bytes_of<float>;
  store_tile<0>(sums, stride_bytes);
  store_tile<2>(sums + (tile_rows * stride), stride_bytes);
  store_tile<1>(sums + lanes, stride_bytes);
  store_tile<3>(sums + (tile_rows * stride) + lanes, stride_bytes);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE::split_product
