// Software prefetching, for `.simd.cc` files. A prefetch cannot fault, so no address here needs to
// be valid.
//
// One stream of reads does not keep memory busy. With AVX-512, a kernel that reads in order
// therefore prefetches from the next eight pages in turn. That is slower on Zen 3 and Zen 5, so the
// other instruction sets, and Zen 5, prefetch 2 KiB ahead.
#pragma once

#include TILEWRIGHT_ISA_HEADER

#include "core/dtypes.h"
#include "core/plan.h"
#include "cpu/machine.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t cache_line = 64;

enum class Cache : std::uint8_t { l2 = 2, l1 = 3 };  // The values are __builtin_prefetch's.

/// The default is L2, because prefetching into L1 made most kernels slower, by up to a fifth.
template <Cache cache = Cache::l2>
TILEWRIGHT_INLINE void prefetch(const void* base, int64_t bytes = 0) {
  const std::intptr_t address = reinterpret_cast<std::intptr_t>(base) + bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the object
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(cache));
}

/// Prefetches the cache lines of one pack of T, starting `bytes` past `base`.
template <class T>
TILEWRIGHT_INLINE void prefetch_pack(const T* base, int64_t bytes) {
  prefetch(base, bytes);
  if constexpr (pack_size * bytes_of<T> > cache_line) prefetch(base, bytes + cache_line);
}

/// Prefetches up to the first KiB of a row of `bytes` bytes. On a longer row, the hardware's
/// prefetcher then takes over.
template <Cache cache = Cache::l2>
TILEWRIGHT_INLINE void prefetch_row(const void* base, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < bytes && at < 1024; at += cache_line)
    prefetch<cache>(base, offset + at);
}

inline constexpr int64_t page_bytes = 4096;
inline constexpr int64_t onward_pages = 8;
inline constexpr int64_t onward_bytes = onward_pages * page_bytes;

/// Prefetches one cache line for each line that a kernel reads in order. While the kernel reads one
/// block of `onward_pages` pages, successive calls cover the next block, alternating between its
/// pages.
TILEWRIGHT_INLINE void prefetch_in_turns(const void* base, int64_t bytes) {
  const int64_t within = (reinterpret_cast<std::intptr_t>(base) + bytes) & (onward_bytes - 1);
  const int64_t line = within / cache_line;
  prefetch(base, bytes - within + onward_bytes + (line % onward_pages * page_bytes) +
                     (line / onward_pages * cache_line));
}

/// Prefetches for a kernel that reads the first `bytes` of each row, in order. Where short rows
/// have gaps between them, it prefetches from a later row, so as not to fetch the gaps.
class ReadAhead {
 public:
  /// For rows without gaps.
  ReadAhead() = default;

  TILEWRIGHT_INLINE ReadAhead(int64_t bytes, int64_t stride) {
    if (bytes == stride || bytes >= 8 * onward_bytes) return;
    distance_ = bytes > 0 && bytes < page_bytes ? page_bytes / bytes * stride : stride;
  }

  /// Call this for each cache line that the kernel reads.
  TILEWRIGHT_INLINE void line(const void* base, int64_t bytes = 0) const {
    if (may_take_turns && distance_ == 0) return prefetch_in_turns(base, bytes);
    prefetch(base, bytes + distance_);
  }

  TILEWRIGHT_INLINE void lines(const void* base, int64_t bytes) const {
    for (int64_t at = 0; at < bytes; at += cache_line) line(base, at);
  }

  template <class T>
  TILEWRIGHT_INLINE void pack(const T* base) const {
    lines(base, pack_size * bytes_of<T>);
  }

 private:
  static constexpr bool may_take_turns = vector_bytes == cache_line;

  /// How many bytes ahead to prefetch, or 0 to prefetch from several pages in turn.
  int64_t distance_ =
      may_take_turns && cpu::detected_machine.tuning.prefetches_pages_in_turn ? 0 : page_bytes / 2;
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
