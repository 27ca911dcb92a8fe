// Kernels that read an index, and what they make of it.
#pragma once

#include <bit>

#include "cuda/index_report.h"
#include "cuda/rows.h"

namespace tilewright::scatter::on_cuda {

/// Long segments are summed along a fixed tree over the sorted positions: a leaf is this many
/// rows, and a branch this many leaves.
inline constexpr int tree_fan = 128;

/// Several lists are sorted as one, in which segment s of list l has the key l * segments + s.
struct Sizes {
  int64_t lists;
  int64_t copies;  ///< Batches that share the only list.
  int64_t length;
  int64_t segments;

  constexpr int64_t entries() const { return lists * length; }
  constexpr int64_t keys() const { return lists * segments; }
  constexpr int64_t leaves() const { return entries() / tree_fan; }
  constexpr int64_t branches() const { return leaves() / tree_fan; }

  /// A skipped row has the key `keys()` or, before the start of an indptr that needs no sort, -1.
  int key_bits() const { return static_cast<int>(std::bit_width(std::uint64_t(keys()) | 1)); }
};

/// An index, and the means to tell the host of its first entry that is out of range.
struct CheckedIndex {
  cuda::Rows entries;
  cuda::Rows positions;  ///< Entry i's offset is its row-major position in the caller's tensor.
  cuda::Rows given;      ///< The caller's tensor, by those positions.
  bool is_int64;
  int64_t pointers;                    ///< In each list of an indptr; -1 for an index.
  cuda::IndexReport::Finding finding;  ///< Without position and value.

  /// Starts as zero. Of all the bad positions, the largest complement.
  unsigned long long* first_bad;
  cuda::IndexReport* report;
};

struct SortedEntries {
  const std::int32_t* order;  ///< Positions within their list, by key; skipped ones last.
  std::int32_t* offsets;      ///< [keys + 1], into `order`.
  std::int32_t* owners;       ///< For each leaf, the key of all its rows, or -1.
};

struct KeysArgs {
  CheckedIndex index;
  Sizes sizes;
  std::uint32_t* keys;
  std::int32_t* positions;
};

cuda::Kernel<KeysArgs> keys_kernel();

/// It also reports what `keys_kernel` found.
struct OffsetsArgs {
  CheckedIndex index;
  Sizes sizes;
  const std::uint32_t* sorted_keys;
  SortedEntries sorted;
};

cuda::Kernel<OffsetsArgs> offsets_kernel();

cuda::Kernel<CheckedIndex> report_kernel();

/// Here only entries from the limit up are bad.
struct LargestArgs {
  static constexpr int items = 16;

  CheckedIndex index;
  int64_t count;
  unsigned long long* size;  ///< Starts as zero, and becomes the largest entry plus one.
};

cuda::Kernel<LargestArgs> largest_kernel();

}  // namespace tilewright::scatter::on_cuda
