// The header that `.simd.cc` files include. It has loads, stores and arithmetic on *packs*, which
// are two vectors of floats, and is written once for all instruction sets. The header of the set
// being compiled provides:
//
//   registers                        how many vector registers there are
//   fma(a, b, c)                     a * b + c, fused where the hardware can
//   narrow(low, high)                I32 to I16 or I16 to U8, in order, for values that fit
//   subtract_saturating(a, b)        on U16 and I16
//   load_bytes_as_u16, _as_u32       one byte into each lane
//   widen_halves, round_to_halves    float16 conversions
//   load_first, store_first          fewer bytes than a vector, touching no others; loads add zeros
//   stream(address, vector)          a store past the cache, to an address aligned to 16 bytes
//
// With TILEWRIGHT_HAS_LOOKUP, look_up(nibbles, tables) maps 32 nibbles to floats, by one
// NibbleTable or by one for each 16 nibbles. Slot i comes from nibble looked_up_nibble(i, tables).
// With TILEWRIGHT_HAS_BF16_DOT, look_up_pairs does so for bfloat16, and dot_pairs multiplies those.
// With TILEWRIGHT_HAS_BYTES:
//
//   dot_bytes(small, any_sign, sums) adds four products to each 32 bits; `small` is from 0 to 127
//   widen_sums(sums)                 those ByteSums as I32. They may be two sums of 16 bits, which
//                                    wrap around, so the total of each must fit in an int16
//   runs_dot_bytes()                 whether this CPU has that instruction
//   shuffle_bytes(tables, index)     a lookup within each 16 bytes; a top bit gives zero
//   saturate_to_bytes(a, b)          each 16 bytes hold that part of a, then that part of b
#pragma once

#include TILEWRIGHT_ISA_HEADER

#include <algorithm>
#include <type_traits>

#include "core/dtypes.h"
#include "cpu/isa.h"
#include "cpu/simd/prefetch.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr cpu::Isa isa = cpu::Isa::TILEWRIGHT_ISA;

/// Whether streaming stores may alternate between rows, which is slow unless each store fills a
/// cache line.
inline constexpr bool streams_interleave = vector_bytes == cache_line;

TILEWRIGHT_INLINE Pack splat_pack(float value) { return {splat(value), splat(value)}; }
TILEWRIGHT_INLINE Pack operator+(Pack a, Pack b) { return {a.low + b.low, a.high + b.high}; }
TILEWRIGHT_INLINE Pack operator-(Pack a, Pack b) { return {a.low - b.low, a.high - b.high}; }
TILEWRIGHT_INLINE Pack operator*(Pack a, Pack b) { return {a.low * b.low, a.high * b.high}; }
TILEWRIGHT_INLINE Pack fma(Pack a, Pack b, Pack c) {
  return {fma(a.low, b.low, c.low), fma(a.high, b.high, c.high)};
}

/// Reduces all the lanes with `combine`, and leaves the result in every lane.
template <int distance = lanes / 2, class V, class Combine>
TILEWRIGHT_INLINE V across_lanes(V value, Combine combine) {
  value = combine(value, swap_lanes<distance>(value));
  if constexpr (distance > 1) return across_lanes<distance / 2>(value, combine);
  return value;
}

TILEWRIGHT_INLINE float sum_lanes(F32 value) {
  return across_lanes(value, [](F32 a, F32 b) { return a + b; })[0];
}

/// Lane i gets `sum_lanes(values[i])`, bit for bit. This takes three instructions for each vector,
/// where `sum_lanes` takes eight.
template <std::size_t count, int distance = lanes / 2>
TILEWRIGHT_INLINE F32 sum_lanes_of_each(const std::array<F32, count>& values) {
  static_assert(count <= lanes);
  if constexpr (distance == 0) {
    return values[0];
  } else {
    std::array<F32, std::min<std::size_t>(count, distance)> halves;
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < halves.size(); ++i) {
      const auto [near, far] =
          exchange_lanes<distance>(values[i], values[i + distance < count ? i + distance : i]);
      halves[i] = near + far;
    }
    return sum_lanes_of_each<halves.size(), distance / 2>(halves);
  }
}

// ---- Doubles

/// A pack at twice the precision.
struct WidePack {
  F64 parts[4];
};

TILEWRIGHT_INLINE WidePack widen(Pack values) {
  const auto low = __builtin_convertvector(values.low, Vector<double, lanes>);
  const auto high = __builtin_convertvector(values.high, Vector<double, lanes>);
  WidePack wide;
  __builtin_memcpy(&wide.parts[0], &low, sizeof low);
  __builtin_memcpy(&wide.parts[2], &high, sizeof high);
  return wide;
}

TILEWRIGHT_INLINE Pack narrow(const WidePack& wide) {
  const auto part = [&](int i) {
    return __builtin_convertvector(wide.parts[i], Vector<float, lanes / 2>);
  };
  return {lanes_of<0, lanes>(part(0), part(1)), lanes_of<0, lanes>(part(2), part(3))};
}

TILEWRIGHT_INLINE WidePack operator+(const WidePack& a, const WidePack& b) {
  return {{a.parts[0] + b.parts[0], a.parts[1] + b.parts[1], a.parts[2] + b.parts[2],
           a.parts[3] + b.parts[3]}};
}

TILEWRIGHT_INLINE WidePack operator*(const WidePack& a, const WidePack& b) {
  return {{a.parts[0] * b.parts[0], a.parts[1] * b.parts[1], a.parts[2] * b.parts[2],
           a.parts[3] * b.parts[3]}};
}

TILEWRIGHT_INLINE WidePack load_wide(const double* from) {
  constexpr int64_t step = lanes / 2;
  return {{load_vector<F64>(from), load_vector<F64>(from + step),
           load_vector<F64>(from + (2 * step)), load_vector<F64>(from + (3 * step))}};
}

TILEWRIGHT_INLINE void store_wide(double* to, const WidePack& wide) {
  TILEWRIGHT_UNROLL
  for (int i = 0; i < 4; ++i) store_vector(to + (i * lanes / 2), wide.parts[i]);
}

// ---- bfloat16

/// How a pack's lanes relate to memory. With `any`, bfloat16 is widened by a shift and a mask, with
/// no shuffle, which puts the even elements in `low` and the odd ones in `high`. A store undoes
/// that order, so `any` suits work in which every operand has the same dtype.
enum class Order : std::uint8_t { natural, any };

template <Order order>
TILEWRIGHT_INLINE Pack widen_bfloats(U16 bits) {
  if constexpr (order == Order::any) {
    return {as<F32>(as<U32>(bits) << 16), as<F32>(as<U32>(bits) & 0xffff0000)};
  } else {
    const auto wide = __builtin_convertvector(bits, Vector<std::uint32_t, pack_size>);
    U32 parts[2];
    __builtin_memcpy(parts, &wide, sizeof wide);
    return {as<F32>(parts[0] << 16), as<F32>(parts[1] << 16)};
  }
}

/// Rounds to nearest even. It uses integers on every instruction set, because AVX-512's conversion
/// flushes subnormals. The values must be results of arithmetic, whose NaNs are quiet and so remain
/// NaN without their low bits.
template <Order order>
TILEWRIGHT_INLINE U16 round_to_bfloats(Pack values) {
  // Gather the upper halves, which are kept, and the lower halves, which are dropped, into a vector
  // each. Every later instruction then works on the whole pack.
  I16 kept;
  I16 dropped;
  const I32 low = as<I32>(values.low);
  const I32 high = as<I32>(values.high);
  if constexpr (order == Order::any) {
    const auto even_and_odd = [](auto even, auto odd) {
      if constexpr (vector_bytes == 16) {  // SSE2 has no blend.
        return as<I16>((as<U32>(even) & 0xffff) | (as<U32>(odd) & 0xffff0000));
      } else {
        return [&]<int... i>(std::integer_sequence<int, i...>) {
          return __builtin_shufflevector(as<I16>(even), as<I16>(odd), (i + (i % 2 * pack_size))...);
        }(std::make_integer_sequence<int, pack_size>{});
      }
    };
    kept = even_and_odd(as<U32>(low) >> 16, high);
    dropped = even_and_odd(low, as<U32>(high) << 16);
  } else {
    kept = narrow(low >> 16, high >> 16);
    dropped = narrow(as<I32>(as<U32>(low) << 16) >> 16, as<I32>(as<U32>(high) << 16) >> 16);
  }
  // The top dropped bit says whether to round up. Subtracting 1 where the kept half is even makes a
  // tie round down there.
  const I16 round_up = as<I16>(subtract_saturating(as<U16>(dropped), as<U16>(~kept & 1))) >> 15;
  // The NaNs 0x7fff and 0xffff must not round up into zeros. Saturation protects the first, and
  // `max` the second.
  return max(as<U16>(subtract_saturating(kept, round_up)), as<U16>(kept));
}

// ---- Loads and stores

/// Passed in place of a count, to say at compile time that a pack is whole.
struct Whole {};

TILEWRIGHT_INLINE U8 load_bytes(const void* from, int64_t bytes) {
  return bytes >= vector_bytes ? load_vector<U8>(from) : load_first(from, bytes);
}

TILEWRIGHT_INLINE void store_bytes(void* to, U8 value, int64_t bytes) {
  bytes >= vector_bytes ? store_vector(to, value) : store_first(to, value, bytes);
}

constexpr int64_t count_of(Whole /*tag*/) { return pack_size; }
constexpr int64_t count_of(int64_t count) { return count; }

/// Loads `count` elements as floats, and fills the rest of the pack with zeros.
template <Order order, class T, class Count = Whole>
TILEWRIGHT_INLINE Pack load(const T* from, Count count = {}) {
  const int64_t bytes = count_of(count) * bytes_of<T>;
  const U8 first = load_bytes(from, bytes);
  if constexpr (std::is_same_v<T, float>) {
    return {as<F32>(first),
            bytes > vector_bytes ? as<F32>(load_bytes(from + lanes, bytes - vector_bytes)) : F32{}};
  } else if constexpr (std::is_same_v<T, Half>) {
    return widen_halves(as<U16>(first));
  } else {
    return widen_bfloats<order>(as<U16>(first));
  }
}

template <Order order, class T>
TILEWRIGHT_INLINE U8 round_to(Pack values) {
  return as<U8>(std::is_same_v<T, Half> ? round_to_halves(values)
                                        : round_to_bfloats<order>(values));
}

template <Order order, class T, class Count = Whole>
TILEWRIGHT_INLINE void store(T* to, Pack values, Count count = {}) {
  const int64_t bytes = count_of(count) * bytes_of<T>;
  if constexpr (std::is_same_v<T, float>) {
    store_bytes(to, as<U8>(values.low), bytes);
    if (bytes > vector_bytes) store_bytes(to + lanes, as<U8>(values.high), bytes - vector_bytes);
  } else {
    store_bytes(to, round_to<order, T>(values), bytes);
  }
}

template <Order order, class T>
TILEWRIGHT_INLINE void stream(T* to, Pack values) {
  if constexpr (std::is_same_v<T, float>) {
    stream(to, as<U8>(values.low));
    stream(to + lanes, as<U8>(values.high));
  } else {
    stream(to, round_to<order, T>(values));
  }
}

// ---- Loops

/// Calls `body(position, count)` for each pack of a range. The count is `Whole`, except for a
/// partial pack at the end.
template <class Body>
TILEWRIGHT_INLINE void for_each_pack(Range range, Body body) {
  int64_t at = range.begin;
  for (; at + pack_size <= range.end; at += pack_size) body(at, Whole{});
  // The mask changes nothing, but tells the compiler that the count is less than a pack.
  if (at < range.end) body(at, (range.end - at) & (pack_size - 1));
}

/// The part of a row that streaming stores can write without sharing a cache line with plain ones,
/// which would cost more than streaming saves.
template <class T>
TILEWRIGHT_INLINE Range streamable_part(const T* row, int64_t count) {
  const int64_t address = reinterpret_cast<std::intptr_t>(row);
  constexpr int64_t step = std::max(pack_size, vector_bytes / bytes_of<T>);
  // If this row is aligned and whole, its neighbours will be too, so no cache line gets plain
  // stores.
  if (address % 16 == 0 && count % step == 0) return {0, count};
  if (address % bytes_of<T> != 0 || count * bytes_of<T> < 16 * cache_line) return {};
  const int64_t head = (-address & (cache_line - 1)) / bytes_of<T>;
  return {head, head + round_down(count - head, std::max(step, cache_line / bytes_of<T>))};
}

/// Fills a row with the packs that `compute(position, count)` returns. Where the packs begin
/// depends on the row's alignment, so `compute` must treat each element independently.
template <Order order, class T, class Compute>
TILEWRIGHT_INLINE void write_row(T* row, int64_t length, bool streaming, Compute compute) {
  const Range streamed = streaming ? streamable_part(row, length) : Range{};
  const auto write_plainly = [&](int64_t at, auto count) __attribute__((always_inline)) {
    store<order>(row + at, compute(at, count), count);
  };
  for_each_pack({0, streamed.begin}, write_plainly);
  int64_t next = streamed.begin;
  // Where the row is aligned to whole vectors, this loop spares `stream` its test of the address.
  if (reinterpret_cast<std::intptr_t>(row + next) % vector_bytes == 0) {
    for (; next + (2 * pack_size) <= streamed.end; next += 2 * pack_size) {
      auto* aligned = static_cast<T*>(__builtin_assume_aligned(row + next, vector_bytes));
      const Pack first = compute(next, Whole{});
      const Pack second = compute(next + pack_size, Whole{});
      stream<order>(aligned, first);
      stream<order>(aligned + pack_size, second);
    }
  }
  for (; next < streamed.end; next += pack_size) stream<order>(row + next, compute(next, Whole{}));
  for_each_pack({streamed.end, length}, write_plainly);
}

template <class T>
TILEWRIGHT_INLINE void copy_row(T* to, const T* from, int64_t length, bool streaming) {
  constexpr int64_t step = vector_bytes / bytes_of<T>;
  const Range streamed = streaming ? streamable_part(to, length) : Range{};
  const auto copy_plainly = [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += step) {
      const int64_t bytes = (end - at) * bytes_of<T>;
      store_bytes(to + at, load_bytes(from + at, bytes), bytes);
    }
  };
  copy_plainly(0, streamed.begin);
  int64_t at = streamed.begin;
  // As in write_row, the aligned loop spares `stream` its test of the address.
  if (reinterpret_cast<std::intptr_t>(to + at) % vector_bytes == 0) {
    for (; at + (8 * step) <= streamed.end; at += 8 * step) {
      auto* aligned = static_cast<T*>(__builtin_assume_aligned(to + at, vector_bytes));
      TILEWRIGHT_UNROLL
      for (int i = 0; i < 8; ++i)
        stream(aligned + (i * step), load_vector<U8>(from + at + (i * step)));
    }
  }
  for (; at < streamed.end; at += step) stream(to + at, load_vector<U8>(from + at));
  copy_plainly(streamed.end, length);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE

/// The entry of a kernel table that calls `kernel<T>` for the `dtype` of its first argument.
#define TILEWRIGHT_BY_FLOAT_TYPE(kernel)                                         \
  [](const auto& first, auto... rest) {                                          \
    with_float_type(first.dtype, [&]<class T>() { kernel<T>(first, rest...); }); \
  }

/// Makes `table` what cpu::kernels_for returns for this instruction set.
#define TILEWRIGHT_EXPORT_KERNELS(table)                                                       \
  template <>                                                                                  \
  auto tilewright::cpu::kernels_for<std::remove_const_t<decltype(tilewright::table)>,          \
                                    tilewright::simd::isa>() -> decltype(tilewright::table)& { \
    return table;                                                                              \
  }                                                                                            \
  static_assert(true)
