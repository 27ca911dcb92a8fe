// CUDA C++'s keywords, vector types and built-in functions, on the stand-in's threads.
#pragma once

#include <bit>
#include <cmath>

#include "threads.h"

namespace stand_in {

/// A GPU faults on an access whose address is no multiple of its size.
template <class T, class Pointee>
T* if_aligned(Pointee* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T) != 0) fault("an access is misaligned");
  return static_cast<T*>(address);
}

/// Compiles only if every architecture can meet these launch bounds, since a developer's build does
/// not show nvcc them all. The result is a harmless alignment.
consteval int checked_bounds(int threads, int blocks = 1) {
  if (threads > 1024 || threads * blocks > 1536 || blocks > 16) fault("use `blocks_up_to`");
  return 16;
}

}  // namespace stand_in

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA chose the names

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...) __attribute__((aligned(::stand_in::checked_bounds(__VA_ARGS__))))

#define threadIdx (::stand_in::current->index)
#define blockIdx (::stand_in::current->block->index)
inline const stand_in::Index& blockDim = stand_in::grid.threads;
inline const stand_in::Index& gridDim = stand_in::grid.blocks;

// Their alignment lets UBSan find a misaligned vector access that bypasses `if_aligned`.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using std::isfinite;
using std::isnan;

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<std::uint64_t>(__uint128_t{a} * b >> 64);
}

inline float __fdividef(float a, float b) { return a * (1 / b); }

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

template <class T>
T __ldg(const T* address) {
  return *stand_in::if_aligned<const T>(address);
}
#define __ldcs __ldg
#define __ldcg __ldg

// Fibers never interrupt each other, so these need no locks.

template <class T, class Combine>
T update_atomically(T* address, Combine combine) {
  const T old = *address;
  *address = combine(old);
  return old;
}

template <class T>
T atomicAdd(T* address, T value) {
  return update_atomically(address, [&](T old) { return old + value; });
}

template <class T>
T atomicMax(T* address, T value) {
  return update_atomically(address, [&](T old) { return max(old, value); });
}

template <class T>
T atomicXor(T* address, T value) {
  return update_atomically(address, [&](T old) { return old ^ value; });
}

template <class T>
T atomicCAS(T* address, T expected, T value) {
  return update_atomically(address, [&](T old) { return old == expected ? value : old; });
}

inline void __threadfence_system() {}

inline void sync_on_barrier(int number, unsigned threads) {
  stand_in::Barrier& barrier = stand_in::current->block->barriers.at(number);
  barrier.wait(barrier.arrive(threads));
}

inline void __syncthreads() { sync_on_barrier(0, blockDim.x * blockDim.y); }

// The mask is always the whole warp, which must then attend.

inline void __syncwarp() { static_cast<void>(stand_in::Exchange(0)); }

template <class T>
T __shfl_sync(unsigned /*mask*/, T value, int lane) {
  return stand_in::Exchange(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int bits) {
  return stand_in::Exchange(value)[stand_in::current->lane ^ bits];
}

template <class T>
T __shfl_up_sync(unsigned /*mask*/, T value, unsigned distance) {
  const unsigned lane = stand_in::current->lane;
  return stand_in::Exchange(value)[lane >= distance ? lane - distance : lane];
}

template <class T>
T __shfl_down_sync(unsigned /*mask*/, T value, unsigned distance) {
  const unsigned lane = stand_in::current->lane;
  return stand_in::Exchange(value)[lane + distance < 32 ? lane + distance : lane];
}

template <class Combine>
unsigned reduce_over_warp(unsigned value, Combine combine) {
  const stand_in::Exchange all(value);
  unsigned result = 0;
  for (unsigned lane = 0; lane < 32; ++lane) result = combine(result, all[lane], lane);
  return result;
}

inline unsigned __reduce_xor_sync(unsigned /*mask*/, unsigned value) {
  return reduce_over_warp(value, [](unsigned a, unsigned b, unsigned) { return a ^ b; });
}

inline unsigned __reduce_max_sync(unsigned /*mask*/, unsigned value) {
  return reduce_over_warp(value, [](unsigned a, unsigned b, unsigned) { return max(a, b); });
}

inline bool __any_sync(unsigned mask, bool value) {
  return __reduce_max_sync(mask, value ? 1 : 0) != 0;
}

inline bool __all_sync(unsigned mask, bool value) { return !__any_sync(mask, !value); }

inline unsigned __match_any_sync(unsigned /*mask*/, unsigned value) {
  return reduce_over_warp(value, [&](unsigned peers, unsigned other, unsigned lane) {
    return peers | (other == value ? 1U << lane : 0);
  });
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
