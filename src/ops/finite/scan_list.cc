// Checks each tensor of a non_finite_check, and keeps the little that a scan needs of it.
#include "ops/finite/scan_list.h"

#include "ops/finite/non_finite_check.h"

namespace tilewright::finite {

ScanList::ScanList(std::size_t capacity) : check_(op_name), capacity_(capacity) {
  entries_.reserve(capacity);
}

void ScanList::add(const TensorView& tensor) {
  check_.tensor({{"tensors", std::ssize(entries_)}, tensor}, scanned_dtypes);
  device_ = tensor.device;
  if (is_dense(tensor)) return entries_.push_back({tensor.data, byte_count(tensor), tensor.dtype});

  const TensorView sorted = in_memory_order(tensor);
  Entry& entry = entries_.emplace_back(Entry{sorted.data, byte_count(sorted), sorted.dtype});
  if (is_dense(sorted)) return;
  entry.with_gaps = static_cast<int>(with_gaps_.size());
  with_gaps_.push_back(sorted);
}

void ScanList::check_output(const TensorView& out) {
  check_.tensor({"out", out}, {DType::float32});
  check_.shape({"out", out}, {1});
  const int64_t flag = reinterpret_cast<std::intptr_t>(out.data);
  for (const Entry& entry : entries_) {
    const int64_t first = reinterpret_cast<std::intptr_t>(entry.data);
    if (entry.has_gaps() || (first < flag + bytes_of<float> && flag < first + entry.bytes)) {
      check_.separate({"out", out}, {{"tensors", &entry - entries_.data()}, view_of(entry)});
    }
  }
}

TensorView ScanList::view_of(const Entry& entry) const {
  if (entry.has_gaps()) return with_gaps_[static_cast<std::size_t>(entry.with_gaps)];
  return {entry.data, entry.dtype, {entry.bytes / size_of(entry.dtype)}, device_};
}

}  // namespace tilewright::finite
