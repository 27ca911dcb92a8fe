// Stands in for the compiler's header: the AVX-512 intrinsics that the kernels use, as scalar loops
// written from Intel's descriptions. Masked accesses touch only their bytes, so sanitizers see
// them.
#pragma once

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "core/formats.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): Intel chose the names

using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));
inline constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace emulation {

template <class Lane, class Vector>
Lane lane(const Vector& vector, std::size_t index) {
  Lane value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + (index * sizeof(Lane)),
              sizeof value);
  return value;
}

template <class Vector, class Lane, class Compute>
[[gnu::noinline]] Vector generate(Compute compute) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> values;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<Lane>(compute(i));
  return __builtin_bit_cast(Vector, values);
}

template <class Lane>
int saturate(int value) {
  return std::clamp<int>(value, std::numeric_limits<Lane>::min(), std::numeric_limits<Lane>::max());
}

/// Each 128 bits of the result hold that part of a, then that part of b.
template <class From, class To>
__m512i pack(__m512i a, __m512i b) {
  constexpr std::size_t count = 16 / sizeof(From);
  return generate<__m512i, To>([&](std::size_t i) {
    return saturate<To>(
        lane<From>(i / count % 2 == 0 ? a : b, (i / (2 * count) * count) + (i % count)));
  });
}

template <class Lane>
__m512i subtract(__m512i a, __m512i b) {
  return generate<__m512i, Lane>(
      [&](std::size_t i) { return saturate<Lane>(lane<Lane>(a, i) - lane<Lane>(b, i)); });
}

template <class A, class B, std::size_t count>
int dot(__m512i a, __m512i b, std::size_t group) {
  int sum = 0;
  for (std::size_t i = group * count; i < (group + 1) * count; ++i) {
    sum += lane<A>(a, i) * lane<B>(b, i);
  }
  return sum;
}

inline float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

}  // namespace emulation

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return emulation::generate<__m512, float>(
      [&](std::size_t i) { return std::fma(a[i], b[i], c[i]); });
}

inline __m512i _mm512_packs_epi32(__m512i a, __m512i b) {
  return emulation::pack<std::int32_t, std::int16_t>(a, b);
}

inline __m512i _mm512_packs_epi16(__m512i a, __m512i b) {
  return emulation::pack<std::int16_t, std::int8_t>(a, b);
}

inline __m512i _mm512_packus_epi16(__m512i a, __m512i b) {
  return emulation::pack<std::int16_t, std::uint8_t>(a, b);
}

inline __m512i _mm512_subs_epu16(__m512i a, __m512i b) {
  return emulation::subtract<std::uint16_t>(a, b);
}
inline __m512i _mm512_subs_epi16(__m512i a, __m512i b) {
  return emulation::subtract<std::int16_t>(a, b);
}

inline __m512i _mm512_cvtepu8_epi16(__m256i a) {
  return emulation::generate<__m512i, std::uint16_t>(
      [&](std::size_t i) { return emulation::lane<std::uint8_t>(a, i); });
}

inline __m512i _mm512_cvtepi8_epi16(__m256i a) {
  return emulation::generate<__m512i, std::int16_t>(
      [&](std::size_t i) { return (emulation::lane<std::uint8_t>(a, i) ^ 0x80) - 0x80; });
}

inline __m512i _mm512_cvtepu8_epi32(__m128i a) {
  return emulation::generate<__m512i, std::uint32_t>(
      [&](std::size_t i) { return emulation::lane<std::uint8_t>(a, i); });
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return emulation::generate<__m512, float>([&](std::size_t i) {
    return tilewright::formats::float16.decode(emulation::lane<std::uint16_t>(a, i));
  });
}

inline __m256i _mm512_cvtps_ph(__m512 a, int /*to nearest*/) {
  return emulation::generate<__m256i, std::uint16_t>(
      [&](std::size_t i) { return tilewright::formats::float16.encode(a[i]); });
}

inline __m512i _mm512_maskz_loadu_epi8(std::uint64_t mask, const void* address) {
  return emulation::generate<__m512i, std::uint8_t>([&](std::size_t i) {
    return (mask >> i & 1) != 0 ? static_cast<const std::uint8_t*>(address)[i] : 0;
  });
}

[[gnu::noinline]] inline void _mm512_mask_storeu_epi8(void* address, std::uint64_t mask,
                                                      __m512i a) {
  for (std::size_t i = 0; i < 64; ++i) {
    if ((mask >> i & 1) != 0)
      static_cast<std::uint8_t*>(address)[i] = emulation::lane<std::uint8_t>(a, i);
  }
}

inline void _mm512_stream_si512(__m512i* address, __m512i a) {
  if (reinterpret_cast<std::uintptr_t>(address) % 64 != 0)
    std::abort();  // as the instruction faults
  std::memcpy(address, &a, sizeof a);
}

inline __m512 _mm512_permutexvar_ps(__m512i index, __m512 a) {
  return emulation::generate<__m512, float>(
      [&](std::size_t i) { return a[emulation::lane<std::uint32_t>(index, i) % 16]; });
}

inline __m512i _mm512_permutexvar_epi16(__m512i index, __m512i a) {
  return emulation::generate<__m512i, std::uint16_t>([&](std::size_t i) {
    return emulation::lane<std::uint16_t>(a, emulation::lane<std::uint16_t>(index, i) % 32);
  });
}

inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i index) {
  return emulation::generate<__m512i, std::uint8_t>([&](std::size_t i) {
    const auto from = emulation::lane<std::uint8_t>(index, i);
    return from >= 0x80 ? 0 : emulation::lane<std::uint8_t>(a, (i / 16 * 16) + (from % 16));
  });
}

inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return emulation::generate<__m512i, std::int16_t>([&](std::size_t i) {
    return emulation::saturate<std::int16_t>(emulation::dot<std::uint8_t, std::int8_t, 2>(a, b, i));
  });
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return emulation::generate<__m512i, int>(
      [&](std::size_t i) { return emulation::dot<std::int16_t, std::int16_t, 2>(a, b, i); });
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return emulation::generate<__m512i, int>([&](std::size_t i) {
    return emulation::lane<int>(sums, i) + emulation::dot<std::uint8_t, std::int8_t, 4>(a, b, i);
  });
}

inline __m512i _mm512_broadcast_i32x4(__m128i a) {
  return emulation::generate<__m512i, long long>([&](std::size_t i) { return a[i % 2]; });
}

inline __m512i _mm512_broadcast_i64x4(__m256i a) {
  return emulation::generate<__m512i, long long>([&](std::size_t i) { return a[i % 4]; });
}

/// The odd pair first, then the even one; subnormals count as zero on the way in and out.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  using emulation::flushed;
  const auto value = [](const __m512bh& pairs, std::size_t i) {
    return flushed(
        __builtin_bit_cast(float, std::uint32_t{emulation::lane<std::uint16_t>(pairs, i)} << 16));
  };
  return emulation::generate<__m512, float>([&](std::size_t i) {
    const float odd =
        flushed(std::fma(value(a, (2 * i) + 1), value(b, (2 * i) + 1), flushed(sums[i])));
    return flushed(std::fma(value(a, 2 * i), value(b, 2 * i), odd));
  });
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
