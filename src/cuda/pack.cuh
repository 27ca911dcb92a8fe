// Loads, rounds and stores floats of any dtype, singly or in packs that stay packed in registers.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/dtypes.h"
#include "cuda/kernel.cuh"

namespace tilewright::cuda {

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Half value) { return half_to_float(value.bits); }
__device__ inline float widen(BFloat16 value) {
  return __uint_as_float(uint32_t{value.bits} << 16);
}

/// Rounds two floats to a 16-bit type, with ties to even, and returns them in one word.
template <class T>
__device__ uint32_t round_pair(float low, float high) {
  return std::is_same_v<T, Half> ? to_half_pair(low, high) : to_bfloat16_pair(low, high);
}

template <class T>
__device__ T round_to(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(round_pair<T>(value, 0))};
  }
}

/// Reads a float whose dtype is known only at run time. It suits inputs that are too small to
/// deserve a kernel for each dtype.
__device__ inline float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float16) return widen(static_cast<const Half*>(data)[index]);
  if (dtype == DType::bfloat16) return widen(static_cast<const BFloat16*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

__device__ inline void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::float16) {
    static_cast<Half*>(data)[index] = round_to<Half>(value);
  } else if (dtype == DType::bfloat16) {
    static_cast<BFloat16*>(data)[index] = round_to<BFloat16>(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

/// `count` consecutive elements: either a single one, or 8 or 16 bytes of them. If `aligned`, one
/// access moves them all.
template <class T, int count, bool aligned = true>
struct Pack {
  using Element = T;
  static constexpr int size = count;
  static constexpr int bytes = static_cast<int>(sizeof(T)) * count;
  static constexpr int word_count = (bytes + 3) / 4;
  using Bits = std::conditional_t<
      bytes == 16, uint4,
      std::conditional_t<bytes == 8, uint2, std::conditional_t<bytes == 4, uint32_t, uint16_t>>>;

  uint32_t words[word_count];

  static __device__ Pack load(const T* from) {
    if constexpr (aligned) {
      return from_bits(load_aligned(reinterpret_cast<const Bits*>(from)));
    } else {
      Pack pack;
#pragma unroll
      for (int w = 0; w < word_count; ++w) {
        if constexpr (sizeof(T) == 4) {
          pack.words[w] = __float_as_uint(from[w]);
        } else {
          pack.words[w] = from[2 * w].bits | (uint32_t{from[(2 * w) + 1].bits} << 16);
        }
      }
      return pack;
    }
  }

  /// Marks the line to be evicted first, which leaves the L2 cache to data that is used again.
  static __device__ Pack load_once(const T* from) {
    static_assert(aligned);
    return from_bits(__ldcs(reinterpret_cast<const Bits*>(from)));
  }

  __device__ void unpack(float (&values)[count]) const {
#pragma unroll
    for (int e = 0; e < count; ++e) {
      if constexpr (sizeof(T) == 4) {
        values[e] = __uint_as_float(words[e]);
      } else if constexpr (std::is_same_v<T, Half>) {
        values[e] = half_to_float(static_cast<uint16_t>(words[e / 2] >> (e % 2 * 16)));
      } else {
        values[e] = __uint_as_float(e % 2 == 0 ? words[e / 2] << 16 : words[e / 2] & 0xffff0000U);
      }
    }
  }

  static __device__ void store(T* to, const float (&values)[count]) {
    if constexpr (aligned && count > 1) {
      uint32_t rounded[word_count];
#pragma unroll
      for (int w = 0; w < word_count; ++w) {
        if constexpr (sizeof(T) == 4) {
          rounded[w] = __float_as_uint(values[w]);
        } else {
          rounded[w] = round_pair<T>(values[2 * w], values[(2 * w) + 1]);
        }
      }
      Bits bits;
      memcpy(&bits, rounded, bytes);
      store_vector(to, bits);
    } else {
#pragma unroll
      for (int e = 0; e < count; ++e) to[e] = round_to<T>(values[e]);
    }
  }

 private:
  static __device__ Pack from_bits(Bits bits) {
    if constexpr (bytes == 16) {
      return {{bits.x, bits.y, bits.z, bits.w}};
    } else if constexpr (bytes == 8) {
      return {{bits.x, bits.y}};
    } else {
      return {{bits}};
    }
  }
};

template <class T, bool aligned = true>
using VectorPack = Pack<T, vector_bytes / sizeof(T), aligned>;

/// Calls `body.template operator()<P>()` with the Pack that `packing` names.
template <class Body>
auto with_pack(DType dtype, Packing packing, Body body) {
  return with_float_type(dtype, [&]<class T>() {
    if (packing == Packing::vector) return body.template operator()<VectorPack<T>>();
    if (packing == Packing::loose) return body.template operator()<VectorPack<T, false>>();
    return body.template operator()<Pack<T, 1>>();
  });
}

/// The same for a kernel that sums nothing across a row, and so has no use for `Packing::loose`.
template <class Body>
auto with_pack(DType dtype, bool vectors, Body body) {
  return with_float_type(dtype, [&]<class T>() {
    return vectors ? body.template operator()<VectorPack<T>>()
                   : body.template operator()<Pack<T, 1>>();
  });
}

}  // namespace tilewright::cuda
