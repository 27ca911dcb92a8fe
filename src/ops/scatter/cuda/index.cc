#include "ops/scatter/cuda/index.h"

#include <array>
#include <utility>

#include "core/rows.h"
#include "cuda/sort.h"

namespace tilewright::scatter {
namespace {

CheckedIndex checked(const cuda::Call& call, const TensorView& entries, const Dims& positions,
                     const TensorView& given, int64_t limit) {
  return {
      .entries = {entries, entries.rank()},
      .positions = {{nullptr, DType::uint8, entries.shape, positions}, entries.rank()},
      .given = {given, given.rank()},
      .is_int64 = entries.dtype == DType::int64,
      .finding = {call.op(), given.shape, limit, 0, 0},
      .first_bad = nullptr,
      .report = call.report,
  };
}

}  // namespace

CheckedIndex checked_index(cuda::Call& call, const Problem& problem) {
  return checked(call, call.input(problem.index, 0), problem.given_strides,
                 call.input(problem.given_index, 0), problem.shape.segments);
}

SortedEntries sort_index(cuda::Call& call, CheckedIndex index, const CudaMeanPlan& plan) {
  // One allocation: through Python, each costs as much as a launch.
  const Sizes& sizes = plan.sizes;
  const int64_t entries = round_up(sizes.entries(), 16);
  auto* words =
      call.scratch().take<std::int32_t>(16 + (4 * entries) + sizes.keys() + 1 + sizes.leaves());
  const auto next = [&](int64_t count) { return std::exchange(words, words + count); };
  index.first_bad = reinterpret_cast<unsigned long long*>(next(16));
  const cuda::Pairs unsorted{reinterpret_cast<std::uint32_t*>(next(entries)), next(entries)};
  const cuda::Pairs sorted{reinterpret_cast<std::uint32_t*>(next(entries)), next(entries)};
  const SortedEntries result{sorted.values, next(sizes.keys() + 1), next(sizes.leaves())};

  call.zero(index.first_bad, sizeof *index.first_bad);
  call.launch(plan.keys, keys_kernel(), {index, sizes, unsorted.keys, unsorted.values});
  cuda::sort_pairs(call, call.scratch(), unsorted, sorted, static_cast<int>(sizes.entries()),
                   sizes.key_bits());
  call.launch(plan.offsets, offsets_kernel(), {index, sizes, sorted.keys, result});
  return result;
}

int64_t largest_index_on_cuda(const TensorView& index_view, int64_t limit, const Context& context) {
  cuda::throw_deferred_error();
  if (element_count(index_view) == 0) return -1;
  cuda::Call call(mean_name, index_view.device, context);
  const TensorView given = call.input(index_view, 0);
  const TensorView entries = unbroadcast(given);
  const int64_t count = element_count(entries);

  std::array<unsigned long long, 2> found{};  // the size, and the first bad entry
  auto* results = call.scratch().take<unsigned long long>(found.size());
  CheckedIndex index = checked(call, entries, contiguous_strides(given.shape), given, limit);
  index.first_bad = results + 1;
  call.zero(results, sizeof found);
  call.launch(cuda::per_thread("largest", ceil_div(count, LargestArgs::items)), largest_kernel(),
              {index, count, results});
  call.download(found.data(), results, sizeof found);
  if (found[1] != 0) {
    const auto position = static_cast<int64_t>(~found[1]);
    int64_t value = 0;  // it is not negative, so its low bytes will do
    call.download(&value, Rows(given, given.rank()).at<std::byte>(position), size_of(given.dtype));
    Checks(mean_name).bad_index(unravel(position, given.shape), value, limit);
  }
  return static_cast<int64_t>(found[0]) - 1;
}

}  // namespace tilewright::scatter
