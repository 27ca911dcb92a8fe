// Surveys an index on all workers, and groups its rows by segment with a counting sort.
#include "ops/scatter/cpu/index_sort.h"

#include <functional>
#include <mutex>

#include "core/dtypes.h"
#include "core/layout.h"
#include "ops/scatter/cpu/counting_sort.h"

namespace tilewright::scatter::on_cpu {
namespace {

/// Finds where each segment starts in an index that is already sorted. Segments are often short, so
/// each search gallops from the previous start: it doubles its step, and then bisects.
template <class T>
void find_offsets(const T* index, int64_t length, Range segments, int64_t* offsets) {
  int64_t low = 0;  // Every position before `low` holds a smaller segment.
  for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
    const auto is_before = [&](int64_t at) { return at < length && read<T>(index + at) < segment; };
    int64_t step = 1;
    for (; is_before(low + step - 1); step *= 2) low += step;
    while ((step /= 2) > 0) low += is_before(low + step - 1) ? step : 0;
    offsets[segment] = low;
  }
}

template <class T>
SortedIndex sort(cpu::Call& call, const T* index, int64_t lists, int64_t length, bool sorted,
                 int64_t segments) {
  const int64_t workers = call.hardware(4 * lists * length * bytes_of<T>).workers;
  auto* offsets = call.scratch().take<int64_t>(segments + 1, lists);
  if (length == 0 || (sorted && lists == 1)) {
    const Split split(segments + 1, workers);
    for (int64_t list = 0; list < lists; ++list) {
      cpu::parallel_for(split.workers, [&](int64_t worker) {
        find_offsets(index, length, split.share(worker), offsets + (list * (segments + 1)));
      });
    }
    return {offsets, nullptr, length, segments, lists};
  }

  auto* rows = call.scratch().take<int64_t>(length, lists);
  if (lists == 1) {
    const int64_t parts = counting_parts(length, segments, workers);
    const CountingSort<T> all(index, length, segments, parts,
                              call.scratch().take<int64_t>(segments, parts));
    all.run(offsets, rows, std::identity{});
    return {offsets, rows, length, segments, lists};
  }

  const Split split(lists, workers);
  auto* cursors = call.scratch().take<int64_t>(segments, split.workers);
  cpu::parallel_for(split.workers, [&](int64_t worker) {
    const Range share = split.share(worker);
    for (int64_t list = share.begin; list < share.end; ++list) {
      const CountingSort<T> one(index + (list * length), length, segments, 1,
                                cursors + (worker * segments));
      one.count(0);
      one.accumulate(offsets + (list * (segments + 1)));
      one.place(0, rows + (list * length), std::identity{});
    }
  });
  return {offsets, rows, length, segments, lists};
}

}  // namespace

IndexFacts survey_index(const cpu::Call& call, const TensorView& index) {
  const IndexKernels& kernels = call.kernels<IndexKernels>();
  const Split split(element_count(index), call.hardware(byte_count(index)).workers);
  IndexFacts all;
  std::mutex mutex;
  cpu::parallel_for(split.workers, [&](int64_t worker) {
    const Range share = split.share(worker);
    // Shares overlap by one entry, so that a decrease from one share to the next is seen.
    const int64_t first = std::max<int64_t>(share.begin - 1, 0);
    const IndexFacts facts = kernels.survey(
        index.dtype, advanced(index.data, first * size_of(index.dtype)), share.end - first);
    const std::scoped_lock lock(mutex);
    all = {std::max(all.largest, facts.largest), all.any_negative || facts.any_negative,
           all.sorted && facts.sorted};
  });
  return all;
}

SortedIndex sort_index(cpu::Call& call, const TensorView& index, const IndexFacts& facts,
                       int64_t segments) {
  const int last = index.rank() - 1;
  return with_index_type(index.dtype, [&]<class T>() {
    return sort(call, static_cast<const T*>(index.data), product(slice(index.shape, 0, last)),
                index.shape[last], facts.sorted, segments);
  });
}

}  // namespace tilewright::scatter::on_cpu
