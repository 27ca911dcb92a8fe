// Loads and stores of partial vectors, for instruction sets that cannot mask a memory access by the
// byte.
#pragma once

#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

// Copies fewer bytes than a vector holds, in pieces of constant size. A call to memcpy would spill
// every vector register.
template <int64_t piece = vector_bytes / 2>
TILEWRIGHT_INLINE void copy_short(void* to, const void* from, int64_t bytes) {
  if (bytes >= piece) {
    __builtin_memcpy(to, from, piece);
    const int64_t rest = bytes & (piece - 1);  // The second piece overlaps the first.
    __builtin_memcpy(static_cast<char*>(to) + rest, static_cast<const char*>(from) + rest, piece);
  } else if constexpr (piece > 1) {
    copy_short<piece / 2>(to, from, bytes);
  }
}

/// Loads fewer than eight bytes, as two pieces that may overlap.
template <class Piece = std::uint32_t>
TILEWRIGHT_INLINE std::uint64_t load_short(const char* from, int64_t bytes) {
  if (bytes >= bytes_of<Piece>) {
    const int64_t rest = bytes & (bytes_of<Piece> - 1);
    return load_vector<Piece>(from) |
           (std::uint64_t{load_vector<Piece>(from + rest)} << (8 * rest));
  }
  if constexpr (bytes_of<Piece> == 4) return load_short<std::uint16_t>(from, bytes);
  return bytes > 0 ? load_vector<std::uint8_t>(from) : 0;
}

/// Loads `bytes` bytes into `words` 64-bit words, padded with zeros. The words are assembled in
/// registers and not in a buffer, because a load that spans several recent stores must wait for all
/// earlier stores to finish.
template <int words>
TILEWRIGHT_INLINE auto load_words(const char* from, int64_t bytes) {
  if constexpr (words == 1) {
    return load_short(from, bytes);
  } else {
    constexpr int64_t half_bytes = words * 4;
    const bool fills_half = bytes >= half_bytes;
    const auto partial =
        load_words<words / 2>(from + (bytes & half_bytes), bytes & (half_bytes - 1));
    using Half = std::remove_const_t<decltype(partial)>;
    const auto joined = [](Half low, Half high) {
      if constexpr (words == 2) {
        return Vector<std::uint64_t, 2>{low, high};
      } else {
        return lanes_of<0, words>(low, high);
      }
    };
    return fills_half ? joined(load_vector<Half>(from), partial) : joined(partial, Half{});
  }
}

TILEWRIGHT_INLINE U8 load_first(const void* address, int64_t bytes) {
  return as<U8>(load_words<vector_bytes / 8>(static_cast<const char*>(address), bytes));
}

TILEWRIGHT_INLINE void store_first(void* address, U8 value, int64_t bytes) {
  copy_short(address, &value, bytes);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
