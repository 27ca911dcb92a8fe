// The constants and small types that host code and kernels share. This file is plain C++.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::cuda {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffffU;
inline constexpr int vector_bytes = 16;
inline constexpr int max_cluster = 8;

/// The least power of two that is at least `count`, but no more than `limit`.
constexpr int power_of_two_for(int64_t count, int limit = warp_size) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

/// A handle to a kernel that takes one `Args`. Host code launches through these handles, which
/// `entry` makes, so nvcc has to compile little besides the kernels.
template <class Args>
struct Kernel {
  const void* address;
};

/// How a thread moves its part of a row.
enum class Packing : std::uint8_t {
  vector,  ///< 16 bytes at once.
  loose,   ///< The same elements one by one, so that alignment cannot change the order of a sum.
  single,  ///< One element, where a row is not a whole number of vectors.
};

/// The elements in a pack. The count ignores alignment, so that the order of a sum depends on the
/// shape and dtype alone.
inline int pack_size(DType dtype, int64_t width) {
  const int64_t size = vector_bytes / size_of(dtype);
  return width % size == 0 ? static_cast<int>(size) : 1;
}

constexpr Packing packing_of(int pack, bool aligned) {
  if (pack == 1) return Packing::single;
  return aligned ? Packing::vector : Packing::loose;
}

}  // namespace tilewright::cuda
