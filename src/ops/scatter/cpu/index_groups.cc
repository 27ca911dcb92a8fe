// Validates an index or an indptr on the CPU, and converts between the forms that passes need.
#include "ops/scatter/cpu/index_groups.h"

#include "core/rows.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter::on_cpu {
namespace {

int64_t read_entry(DType dtype, const void* address) {
  return with_index_type(dtype, [&]<class T>() -> int64_t { return read<T>(address); });
}

/// Finds the first entry outside [0, limit), and throws an error that names it. With `rising`, an
/// entry that is less than the one before it in its list is bad too.
[[noreturn]] void fail_on_bad_entry(const char* op, const char* name, const TensorView& index,
                                    int64_t limit, bool rising) {
  // Along a broadcast axis, the first bad entry is always at position 0, so the others are skipped.
  const TensorView distinct = unbroadcast(index);
  const Rows entries(distinct, distinct.rank());
  auto cursor = entries.from<std::byte>(0);
  int64_t low = 0;
  for (int64_t i = 0, count = element_count(distinct); i < count; ++i) {
    if (!rising || i % distinct.shape[distinct.rank() - 1] == 0) low = 0;
    const int64_t value = read_entry(index.dtype, cursor.next());
    if (value < low || value >= limit) {
      Checks(op).bad_index(name, unravel(i, distinct.shape), value, {low, limit});
    }
    low = value;
  }
  Checks(op).fail<IndexError>(name, " must not change during the call");
}

}  // namespace

TensorView checked_entries(cpu::Call& call, const char* op, const char* name,
                           const TensorView& index, int64_t limit) {
  const TensorView dense = call.input(index, 1);
  const IndexFacts facts = survey_index(call, dense);
  if (facts.any_negative || facts.largest >= limit)
    fail_on_bad_entry(op, name, index, limit, false);
  return dense;
}

Groups::Groups(cpu::Call& call, const Grouping& grouping)
    : call_(call), grouping_(grouping), index_(call.input(grouping.index, grouping.index.rank())) {
  if (grouping.is_indptr) {
    adopt_indptr();
    return;
  }
  facts_ = survey_index(call, index_);
  if (facts_.any_negative || facts_.largest >= grouping.limit()) {
    fail_on_bad_entry(grouping.op, "index", grouping.given_index, grouping.limit(), false);
  }
}

void Groups::adopt_indptr() {
  const Shape& shape = grouping_.shape;
  const int64_t pointers = shape.segments + 1;
  auto* offsets = call_.scratch().take<int64_t>(pointers, grouping_.lists());
  const int64_t given = element_count(index_);  // The indptr is empty if there are no segments.
  const int64_t size = size_of(index_.dtype);
  bool valid = true;
  for (int64_t list = 0, i = 0; list < grouping_.lists(); ++list) {
    for (int64_t low = 0; i < (list + 1) * pointers; low = offsets[i++]) {
      offsets[i] = i < given ? read_entry(index_.dtype, advanced(index_.data, i * size)) : 0;
      valid = valid && offsets[i] >= low && offsets[i] <= shape.length;
    }
  }
  if (!valid)
    fail_on_bad_entry(grouping_.op, "indptr", grouping_.given_index, grouping_.limit(), true);
  sorted_ = {offsets, nullptr, shape.length, shape.segments, grouping_.lists()};
}

const SortedIndex& Groups::sorted() {
  const Shape& shape = grouping_.shape;
  if (sorted_) return *sorted_;
  if (!grouping_.plan) return sorted_.emplace(sort_index(call_, index_, facts_, shape.segments));

  TensorView plan = call_.input(*grouping_.plan, 1);
  if (!is_aligned(plan.data, bytes_of<int64_t>)) {
    plan.data = std::memcpy(call_.scratch().take<int64_t>(plan.shape[0]), plan.data,
                            static_cast<std::size_t>(byte_count(plan)));
  }
  const auto* offsets = static_cast<const int64_t*>(plan.data);
  const int64_t* rows = facts_.sorted ? nullptr : offsets + shape.segments + 1;
  return sorted_.emplace(SortedIndex{offsets, rows, shape.length, shape.segments, 1});
}

TensorView Groups::segments() {
  if (!grouping_.is_indptr) return index_;
  const int64_t length = grouping_.shape.length;
  auto* all = call_.scratch().take<int64_t>(length, grouping_.lists());
  std::fill_n(all, length * grouping_.lists(), -1);
  for (int64_t list = 0; list < grouping_.lists(); ++list) {
    const int64_t* offsets = sorted().of_batch(list).offsets;
    for (int64_t segment = 0; segment < grouping_.shape.segments; ++segment) {
      std::fill(all + (list * length) + offsets[segment],
                all + (list * length) + offsets[segment + 1], segment);
    }
  }
  return {all, DType::int64, {grouping_.lists(), length}};
}

}  // namespace tilewright::scatter::on_cpu

namespace tilewright::scatter {

using namespace on_cpu;

int64_t find_largest(cpu::Call& call, const char* op, const char* name, const TensorView& index,
                     int64_t limit) {
  const TensorView distinct = in_memory_order(index);
  const int64_t largest = survey_index(call, call.input(distinct, distinct.rank())).largest;
  if (largest >= limit) fail_on_bad_entry(op, name, index, limit, false);
  return largest;
}

}  // namespace tilewright::scatter
