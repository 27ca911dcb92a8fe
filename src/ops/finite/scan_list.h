// The tensors of a non_finite_check, checked as they arrive and cut down to what a scan needs.
#pragma once

#include <span>
#include <vector>

#include "core/checks.h"

namespace tilewright::finite {

/// It keeps a small entry for each tensor, because thousands of whole views would not fit the
/// cache, and would take longer to read than the tensors' elements.
class ScanList {
 public:
  struct Entry {
    const void* data;
    int64_t bytes;  ///< The size of its elements, counting a broadcast one once.
    DType dtype;
    int with_gaps = -1;  ///< Its position in `with_gaps_`, or -1 if it is one run of memory.

    bool has_gaps() const { return with_gaps >= 0; }
  };

  /// The first `capacity` entries never move, so another thread may read them while more are added.
  explicit ScanList(std::size_t capacity);

  void add(const TensorView& tensor);

  /// Checks that `out` is one float32 that shares no memory with the tensors.
  void check_output(const TensorView& out);

  bool is_full() const { return entries_.size() >= capacity_; }
  Device device() const { return device_; }
  std::span<const Entry> entries() const { return entries_; }

  /// The entry's elements, in the order of their addresses.
  TensorView view_of(const Entry& entry) const;

 private:
  Checks check_;
  std::size_t capacity_;
  Device device_;
  std::vector<Entry> entries_;
  std::vector<TensorView> with_gaps_;
};

}  // namespace tilewright::finite
