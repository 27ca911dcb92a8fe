// The interface of the GPU kernels that check and sort an index. A *list* is the index of one
// batch, an *entry* is one element of a list, and a *key* numbers a segment among those of all the
// lists.
#pragma once

#include <bit>

#include "cuda/index_report.h"
#include "cuda/rows.h"

namespace tilewright::scatter::on_cuda {

/// Long segments are summed along a fixed tree over the sorted positions. A *leaf* is this many
/// rows, and a *branch* is this many leaves.
inline constexpr int tree_fan = 128;

/// Several lists are sorted as one, in which segment s of list l has the key l * segments + s.
struct Sizes {
  int64_t lists;
  int64_t copies;  ///< The batches that share the list, if there is only one; otherwise 1.
  int64_t length;
  int64_t segments;

  constexpr int64_t entries() const { return lists * length; }
  constexpr int64_t keys() const { return lists * segments; }
  constexpr int64_t leaves() const { return entries() / tree_fan; }
  constexpr int64_t branches() const { return leaves() / tree_fan; }

  /// The bits that the sort must compare. They include the key `keys()`, which marks a skipped row.
  /// A row before the start of a single indptr has the key -1, but such keys are never sorted.
  int key_bits() const { return static_cast<int>(std::bit_width(std::uint64_t(keys()) | 1)); }
};

/// An index, and the means to tell the host of its first entry that is out of range.
struct CheckedIndex {
  cuda::Rows entries;
  cuda::Rows positions;  ///< Entry i's offset is its row-major position in the caller's tensor.
  cuda::Rows given;      ///< The caller's tensor, indexed by those positions.
  bool is_int64;
  int64_t pointers;                    ///< The pointers in each list of an indptr; -1 for an index.
  cuda::IndexReport::Finding finding;  ///< The error to report, less its position and value.

  /// The bitwise complement of the first bad position, or zero if there is none. It is complemented
  /// so that atomicMax on zeroed memory finds the lowest position.
  unsigned long long* first_bad;
  cuda::IndexReport* report;
};

struct SortedEntries {
  /// Each row's number within its list, sorted by key. Skipped rows come last.
  const std::int32_t* order;
  std::int32_t* offsets;  ///< [keys + 1], into `order`.
  std::int32_t* owners;   ///< For each leaf, the key that all its rows share, or -1.
};

struct KeysArgs {
  CheckedIndex index;
  Sizes sizes;
  std::uint32_t* keys;
  std::int32_t* positions;
};

cuda::Kernel<KeysArgs> keys_kernel();

/// The offsets kernel also reports any bad entry that `keys_kernel` found.
struct OffsetsArgs {
  CheckedIndex index;
  Sizes sizes;
  const std::uint32_t* sorted_keys;
  SortedEntries sorted;
};

cuda::Kernel<OffsetsArgs> offsets_kernel();

cuda::Kernel<CheckedIndex> report_kernel();

/// This kernel finds the largest entry. It treats an entry as bad only if it reaches the limit, and
/// ignores negative ones.
struct LargestArgs {
  static constexpr int items = 16;

  CheckedIndex index;
  int64_t count;
  unsigned long long* size;  ///< Starts as zero, and becomes the largest entry plus one.
};

cuda::Kernel<LargestArgs> largest_kernel();

}  // namespace tilewright::scatter::on_cuda
