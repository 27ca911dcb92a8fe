// The CPU's scan of one tensor without gaps, which the main scan and the head start share.
#pragma once

#include <algorithm>

#include "ops/finite/cpu/scan_kernels.h"
#include "ops/finite/scan_list.h"

namespace tilewright::finite::on_cpu {

/// A scan prefetches the start of the tensor that is this many places further down the list.
inline constexpr std::size_t tensors_ahead = 8;

/// Whether some bytes of a tensor without gaps hold a NaN or an Inf.
inline bool scan_dense(const Kernels& kernels, std::span<const ScanList::Entry> entries,
                       std::size_t tensor, Range bytes) {
  const ScanList::Entry& entry = entries[tensor];
  const auto later = [&](std::size_t places) {
    return entries[std::min(tensor + places, entries.size() - 1)].data;
  };
  // Translating the address of a page takes longer than reading a small tensor.
  __builtin_prefetch(later(tensors_ahead));
  const void* next = bytes.end < entry.bytes ? advanced(entry.data, bytes.end)
                                             : later(entry.bytes <= 4096 ? 2 : 1);
  return kernels.any_non_finite(entry.dtype, advanced(entry.data, bytes.begin), bytes.size(), next);
}

}  // namespace tilewright::finite::on_cpu
