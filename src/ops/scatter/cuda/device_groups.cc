// Launches the kernels that check an index on a GPU, turn it into keys and sort it.
#include "ops/scatter/cuda/device_groups.h"

#include <array>

#include "core/rows.h"
#include "cuda/sort.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter::on_cuda {

CheckedIndex checked_index(const cuda::Call& call, const char* name, const TensorView& entries,
                           const Dims& positions, const TensorView& given, int64_t limit) {
  return {
      .entries = {entries, entries.rank()},
      .positions = {{nullptr, DType::uint8, entries.shape, positions}, entries.rank()},
      .given = {given, given.rank()},
      .is_int64 = entries.dtype == DType::int64,
      .pointers = -1,
      .finding = {call.op(), name, given.shape, {0, limit}, 0, 0},
      .first_bad = nullptr,
      .report = call.report,
  };
}

DeviceGroups::DeviceGroups(cuda::Call& call, const Grouping& grouping)
    : call_(call),
      grouping_(grouping),
      plan_(make_cuda_fold_plan(grouping.op, grouping.shape, grouping.lists())),
      index_(checked_index(call, grouping.index_name(), call.input(grouping.index, 0),
                           grouping.given_strides, call.input(grouping.given_index, 0),
                           grouping.limit())) {
  if (!grouping.is_indptr) return;
  index_.pointers = grouping.index.shape[grouping.index.rank() - 1];
  plan_.keys =
      cuda::per_thread("keys", std::max(plan_.sizes.entries(), element_count(grouping.index)));
}

void DeviceGroups::find_keys() {
  if (keys_ != nullptr) return;
  const int64_t entries = round_up(plan_.sizes.entries(), 16);
  auto* words = call_.scratch().take<std::uint32_t>(16 + (2 * entries));
  index_.first_bad = reinterpret_cast<unsigned long long*>(words);
  keys_ = words + 16;
  positions_ = reinterpret_cast<std::int32_t*>(keys_ + entries);
  call_.zero(index_.first_bad, sizeof *index_.first_bad);
  call_.launch(plan_.keys, keys_kernel(), {index_, plan_.sizes, keys_, positions_});
}

const std::uint32_t* DeviceGroups::keys() {
  if (keys_ != nullptr) return keys_;
  find_keys();
  call_.launch({"report", 1, cuda::warp_size}, report_kernel(), index_);
  return keys_;
}

SortedEntries DeviceGroups::parts_of(std::int32_t* words) const {
  std::int32_t* offsets = words + plan_.sizes.entries();
  return {words, offsets, offsets + plan_.sizes.keys() + 1};
}

SortedEntries DeviceGroups::sort_into(std::int32_t* words) {
  const Sizes& sizes = plan_.sizes;
  find_keys();
  SortedEntries result = parts_of(words);
  std::uint32_t* sorted_keys = keys_;
  if (grouping_.is_indptr && sizes.lists == 1) {
    result.order = positions_;
  } else {
    sorted_keys = call_.scratch().take<std::uint32_t>(sizes.entries());
    cuda::sort_pairs(call_, call_.scratch(), {keys_, positions_}, {sorted_keys, words},
                     static_cast<int>(sizes.entries()), sizes.key_bits());
  }
  call_.launch(plan_.offsets, offsets_kernel(), {index_, sizes, sorted_keys, result});
  return result;
}

const SortedEntries& DeviceGroups::sorted() {
  if (sorted_) return *sorted_;
  const Sizes& sizes = plan_.sizes;
  if (grouping_.plan) {
    const TensorView plan = call_.input(*grouping_.plan, 1);
    return sorted_.emplace(parts_of(static_cast<std::int32_t*>(const_cast<void*>(plan.data))));
  }
  return sorted_.emplace(sort_into(
      call_.scratch().take<std::int32_t>(sizes.entries() + sizes.keys() + 1 + sizes.leaves())));
}

}  // namespace tilewright::scatter::on_cuda

namespace tilewright::scatter {

using namespace on_cuda;

int64_t find_largest(cuda::Call& call, const char* op, const char* name,
                     const TensorView& index_view, int64_t limit) {
  cuda::throw_deferred_error();
  if (element_count(index_view) == 0) return -1;
  const TensorView given = call.input(index_view, 0);
  const TensorView entries = unbroadcast(given);
  const int64_t count = element_count(entries);

  // These are the largest entry plus one, and `first_bad`.
  std::array<unsigned long long, 2> found{};
  auto* results = call.scratch().take<unsigned long long>(found.size());
  CheckedIndex index =
      checked_index(call, name, entries, contiguous_strides(given.shape), given, limit);
  index.first_bad = results + 1;
  call.zero(results, sizeof found);
  call.launch(cuda::per_thread("largest", ceil_div(count, LargestArgs::items)), largest_kernel(),
              {index, count, results});
  call.download(found.data(), results, sizeof found);
  if (found[1] != 0) {
    const auto position = static_cast<int64_t>(~found[1]);
    // The bad entry is not negative, so copying an int32 into the low bytes gives its value.
    int64_t value = 0;
    call.download(&value, Rows(given, given.rank()).at<std::byte>(position), size_of(given.dtype));
    Checks(op).bad_index(name, unravel(position, given.shape), value, {0, limit});
  }
  return static_cast<int64_t>(found[0]) - 1;
}

}  // namespace tilewright::scatter
