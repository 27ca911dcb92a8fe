// The vector types of one instruction set. Its header sets TILEWRIGHT_VECTOR_BYTES, includes this,
// and adds the few operations that compilers do not derive well from operators; simd.h lists them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"

// Each instruction set has a namespace of its own. Otherwise the linker could keep, say, the
// AVX-512 copy of an inline function for every set. A test fails if a set's objects define any
// function that another set could share.
#define TILEWRIGHT_SIMD_NAMESPACE tilewright::simd::inline TILEWRIGHT_ISA

// Marks the helpers of an inner loop, which must be inlined so that their vectors stay in
// registers.
#define TILEWRIGHT_INLINE [[gnu::always_inline]] inline
#define TILEWRIGHT_UNROLL _Pragma("GCC unroll 32")

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <class T, int count>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias of a dependent type
  typedef T Type __attribute__((vector_size(count * sizeof(T))));
};

template <class T, int count>
using Vector = typename VectorOf<T, count>::Type;

inline constexpr int64_t vector_bytes = TILEWRIGHT_VECTOR_BYTES;
inline constexpr int64_t lanes = vector_bytes / 4;

using F32 = Vector<float, lanes>;
using F64 = Vector<double, lanes / 2>;
using U8 = Vector<std::uint8_t, 4 * lanes>;
using I8 = Vector<std::int8_t, 4 * lanes>;
using U16 = Vector<std::uint16_t, 2 * lanes>;
using I16 = Vector<std::int16_t, 2 * lanes>;
using U32 = Vector<std::uint32_t, lanes>;
using I32 = Vector<std::int32_t, lanes>;
using U64 = Vector<std::uint64_t, lanes / 2>;

/// The floats that one vector of 16-bit elements holds: the unit in which kernels load and store.
struct Pack {
  F32 low;
  F32 high;
};

inline constexpr int64_t pack_size = 2 * lanes;

template <class To, class From>
TILEWRIGHT_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class V>
TILEWRIGHT_INLINE V load_vector(const void* address) {
  V value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class V>
TILEWRIGHT_INLINE void store_vector(void* address, V value) {
  __builtin_memcpy(address, &value, sizeof value);
}

// Subtracting a vector of zeros broadcasts the value unchanged. Adding one would turn -0 into +0.
TILEWRIGHT_INLINE F32 splat(float value) { return value - F32{}; }

template <class V>
TILEWRIGHT_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
TILEWRIGHT_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

/// Concatenates `a` and `b`, and returns `count` lanes of the result, starting at `first`.
template <int first, int count, class V>
TILEWRIGHT_INLINE auto lanes_of(V a, V b = V{}) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return __builtin_shufflevector(a, b, (first + i)...);
  }(std::make_integer_sequence<int, count>{});
}

/// Lane i becomes lane i ^ distance.
template <int distance, class V>
TILEWRIGHT_INLINE V swap_lanes(V value) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return __builtin_shufflevector(value, value, (i ^ distance)...);
  }(std::make_integer_sequence<int, lanes>{});
}

/// Swaps lane i + distance of `a` with lane i of `b`, for each i where i & distance is zero.
template <int distance, class V>
TILEWRIGHT_INLINE std::array<V, 2> exchange_lanes(V a, V b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return std::array<V, 2>{
        __builtin_shufflevector(a, b, ((i & distance) != 0 ? (i ^ distance) + lanes : i)...),
        __builtin_shufflevector(a, b, ((i & distance) != 0 ? i + lanes : i ^ distance)...)};
  }(std::make_integer_sequence<int, lanes>{});
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
