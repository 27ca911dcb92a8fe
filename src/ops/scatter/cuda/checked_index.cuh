// Reads and checks an index on the device. One kernel records the first bad entry and a later
// kernel reports it, so the error does not depend on timing.
#pragma once

#include "cuda/index_report.cuh"
#include "cuda/kernel.cuh"
#include "ops/scatter/cuda/index_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

__device__ inline int64_t load_index(const cuda::Rows& rows, bool is_int64, int64_t entry) {
  const void* address = cuda::row_at<const void>(rows, entry);
  if (is_int64) return __ldcs(static_cast<const long long*>(address));
  return __ldcs(static_cast<const int*>(address));
}

__device__ inline void note_bad_entry(const CheckedIndex& index, int64_t entry) {
  const auto position = static_cast<unsigned long long>(cuda::offset_of(index.positions, entry));
  atomicMax(index.first_bad, ~position);
}

/// Returns the entry's key. If the entry is out of range, records it and returns -1.
__device__ inline int key_of(const CheckedIndex& index, const Sizes& sizes, uint32_t entry,
                             uint32_t list) {
  const int64_t value = load_index(index.entries, index.is_int64, entry);
  if (value >= 0 && value < sizes.segments) {
    return static_cast<int>((list * sizes.segments) + value);
  }
  note_bad_entry(index, entry);
  return -1;
}

/// Reports the first bad entry, if any, to the host. Only one thread may call this.
__device__ inline void report_bad_entry(const CheckedIndex& index) {
  const unsigned long long first_bad = *index.first_bad;
  if (first_bad == 0) return;
  *index.first_bad = 0;
  const auto position = static_cast<int64_t>(~first_bad);
  report_to_host(index.report, index.finding, [&](cuda::IndexReport::Finding& finding) {
    finding.position = position;
    finding.value = load_index(index.given, index.is_int64, position);
    if (index.pointers > 0 && position % index.pointers > 0) {
      finding.allowed.begin = load_index(index.given, index.is_int64, position - 1);
    }
  });
}

}  // namespace tilewright::scatter::on_cuda
