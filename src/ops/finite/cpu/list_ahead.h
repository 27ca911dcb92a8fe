// Prefetching that carries on from one tensor of a list into the next, for `.simd.cc` files.
#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Prefetches within `data` and, near its end, from the start of `next`, which need not be valid. A
/// list has too many tensors to wait at each one until the hardware finds the new stream of reads.
class ListAhead {
 public:
  TILEWRIGHT_INLINE ListAhead(const void* data, int64_t bytes, const void* next)
      : data_(data),
        next_(next),
        turn_(next == static_cast<const std::byte*>(data) + bytes
                  ? bytes
                  : max<int64_t>(bytes - onward_bytes, 0)) {}

  /// Call it for each line that is read.
  TILEWRIGHT_INLINE void line(int64_t at) const {
    at < turn_ ? within_.line(data_, at) : prefetch(next_, at - turn_);
  }

 private:
  ReadAhead within_;
  const void* data_;
  const void* next_;
  int64_t turn_;
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
