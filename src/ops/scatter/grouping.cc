// Checks an index, lines it up with the tensors that it groups, and counts its segments. The public
// scatter_plan is here too.
#include "ops/scatter/grouping.h"

#include <algorithm>
#include <limits>

#include "ops/scatter/scatter_checked.h"
#include "ops/scatter/with_engine.h"

namespace tilewright {
namespace scatter {
namespace {

/// The axis of src that the index's first axis lines up with.
int first_index_axis(const TensorView& index, int axis) { return index.rank() == 1 ? axis : 0; }

int64_t last_extent(const TensorView& view) { return view.shape[view.rank() - 1]; }
int64_t segments_of_indptr(const TensorView& indptr) {
  return std::max<int64_t>(last_extent(indptr) - 1, 0);
}

void check_index_tensor(Checks& check, const ScatterIndex& index) {
  check.tensor({name_of(index), index.tensor}, indices);
  if (index.is_indptr) check.min_rank({"indptr", index.tensor}, 1, "[..., segments + 1]");
  if (index.plan) check.tensor({"plan", *index.plan}, {DType::int64});
}

/// Returns the largest entry, or -1 if none is larger. Throws if it is `limit` or more.
int64_t largest_entry(const char* op, const ScatterIndex& index, int64_t limit,
                      const Context& context) {
  int64_t largest = -1;
  dispatch(op, index.tensor.device, context, [&](auto& call) {
    largest = find_largest(call, op, name_of(index), index.tensor, limit);
  });
  return largest;
}

/// The length along `axis` at which a tensor of this shape would have too many elements.
int64_t length_limit(const Dims& shape, int axis) {
  return max_elements / std::max<int64_t>(product(without(shape, axis)), 1);
}

int64_t count_segments(const char* op, const ScatterIndex& index, std::optional<int64_t> dim_size,
                       int64_t limit, const Context& context) {
  if (index.is_indptr) return segments_of_indptr(index.tensor);
  if (!dim_size) return largest_entry(op, index, limit, context) + 1;
  if (*dim_size < 0 || *dim_size >= limit) {
    Checks(op).fail("dim_size must be in [0, ", limit, "), got ", *dim_size);
  }
  return *dim_size;
}

/// Returns the scattered axis.
int check_rows(Checks& check, const RowInputs& rows, DTypeSet dtypes) {
  const Argument src{rows.name, rows.src};
  check.tensor(src, dtypes);
  return check_index(check, rows.index, src, rows.dim);
}

/// Describes a tensor with a slice for each segment of rows that have passed `check_rows`.
ResultSpec spec_of_segments(const char* op, const RowInputs& rows, int axis,
                            std::optional<int64_t> dim_size, const Context& context) {
  ResultSpec spec{rows.src.dtype, rows.src.shape};
  spec.shape[axis] =
      count_segments(op, rows.index, dim_size, length_limit(spec.shape, axis), context);
  return spec;
}

}  // namespace

int check_index(Checks& check, const ScatterIndex& given, const Argument& rows, int64_t dim) {
  check_index_tensor(check, given);
  const int axis = check.axis(dim, rows);
  check_index_fits(check, given, rows, axis, dim);
  return axis;
}

void check_index_fits(const Checks& check, const ScatterIndex& given, const Argument& rows,
                      int axis, int64_t dim) {
  const TensorView& index = given.tensor;
  const int first = first_index_axis(index, axis);
  if (given.is_indptr && first + index.rank() - 1 != axis) {
    check.fail("dim must be the last axis of indptr ", index.shape, ", got ", dim);
  }
  bool fits = first + index.rank() <= rows->rank();
  for (int i = 0; fits && i < index.rank() - (given.is_indptr ? 1 : 0); ++i) {
    fits = index.shape[i] == 1 || index.shape[i] == rows->shape[first + i];
  }
  if (!fits && index.rank() == 1) {
    check.fail("index must have shape [", rows->shape[axis], "] to match dim ", dim, " of ",
               rows.name, ' ', rows->shape, ", got ", index.shape);
  }
  if (!fits) {
    check.fail(name_of(given), " must have a shape that broadcasts to the leading axes of ",
               rows.name, ' ', rows->shape, ", got ", index.shape);
  }
}

void check_other_length(const Checks& check, const Argument& other, const Argument& source,
                        int axis, int64_t dim) {
  if (other->rank() == source->rank() &&
      without(other->shape, axis) == without(source->shape, axis)) {
    return;
  }
  check.fail(other.name, " must have the shape of ", source.name, ' ', source->shape,
             " except along dim ", dim, ", got ", other->shape);
}

void check_apart(const Checks& check, const Argument& out, const ScatterIndex& index) {
  check.separate(out, {name_of(index), index.tensor});
  if (index.plan) check.separate(out, {"plan", *index.plan});
}

TensorView broadcast_index(const TensorView& index, const Dims& shape, int axis) {
  TensorView full(index.data, index.dtype, shape, shape, index.device);
  for (int i = 0; i < full.rank(); ++i) {
    const int own = i - first_index_axis(index, axis);
    full.strides[i] =
        own >= 0 && own < index.rank() && index.shape[own] > 1 ? index.strides[own] : 0;
  }
  return full;
}

Grouping group(const char* op, const ScatterIndex& given, const Dims& rows_shape, int axis,
               int64_t segments) {
  const TensorView& index = given.tensor;
  const int rank = rows_shape.size();
  Dims full_shape = rows_shape;
  if (given.is_indptr) {
    full_shape[axis] = last_extent(index);
    if (segments != segments_of_indptr(index)) {
      Checks(op).fail("indptr must have ", segments + 1, " entries along its last axis, for ",
                      counted(segments, "segment"), ", got ", index.shape);
    }
  }

  // Strides decide what is shared, so an index that the caller has expanded is as fast as a 1-D
  // one.
  const TensorView full = broadcast_index(index, full_shape, axis);
  const auto shares_index = [&](int64_t i) {
    return full.strides[static_cast<int>(i)] == 0 || full.shape[static_cast<int>(i)] == 1;
  };
  int row_begin = rank;
  while (row_begin > axis + 1 && shares_index(row_begin - 1)) --row_begin;

  const Dims batch_axes = without(all_axes(row_begin), axis);
  const Dims index_axes = appended(batch_axes, axis);
  const Dims listed = std::ranges::all_of(batch_axes, shares_index) ? Dims{axis} : index_axes;
  const TensorView numbered(nullptr, index.dtype, index.shape);
  const int64_t length = rows_shape[axis];
  const bool plan_fits = given.plan && !given.is_indptr && index.shape == Dims{length} &&
                         given.plan->shape == Dims{length + segments + 1};
  return {
      .op = op,
      .shape = {.batches = product(permuted(full, batch_axes).shape),
                .length = length,
                .width = product(slice(rows_shape, row_begin, rank)),
                .segments = segments},
      .order = joined(index_axes, slice(all_axes(rank), row_begin, rank)),
      .batch_axes = batch_axes.size(),
      .index = permuted(full, listed),
      .is_indptr = given.is_indptr,
      .plan = plan_fits ? given.plan : std::nullopt,
      .given_index = index,
      .given_strides = permuted(broadcast_index(numbered, full_shape, axis), listed).strides,
  };
}

int check_inputs(Checks& check, const ReduceInputs& inputs) {
  return check_rows(check, inputs.rows, dtypes_for(inputs.reduction));
}

int check_inputs(Checks& check, const SoftmaxInputs& inputs) {
  return check_rows(check, inputs.rows, reals);
}

int check_inputs(Checks& check, const ExpandInputs& inputs) {
  check.tensor(inputs.argument(), inputs.gathers() ? numbers : reals);
  check_index_tensor(check, inputs.index);
  return check.axis(inputs.dim, inputs.argument());
}

int check_inputs(Checks& check, const PlanInputs& inputs) {
  check_index_tensor(check, {inputs.index});
  return 0;
}

ResultSpec segments_spec(const Checked<ReduceInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context) {
  return spec_of_segments(checked.op(), checked.inputs().rows, checked.specs(), dim_size, context);
}

ResultSpec segments_spec(const Checked<SoftmaxInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context) {
  const RowInputs& rows = checked.inputs().rows;
  if (is_gpu(rows.src.device) || rows.index.plan) {
    return spec_of_segments(checked.op(), rows, checked.specs(), dim_size, context);
  }
  // The CPU never makes a tensor of this shape, so ids may be as large as hashes or timestamps.
  // The count, which is the largest id plus one, may come back as `dim_size`.
  const int64_t limit = std::numeric_limits<int64_t>::max() - (dim_size ? 0 : 1);
  ResultSpec spec{rows.src.dtype, rows.src.shape};
  spec.shape[checked.specs()] = count_segments(checked.op(), rows.index, dim_size, limit, context);
  return spec;
}

ResultSpec segments_spec(const char* op, const TensorView& src, DTypeSet dtypes,
                         const ScatterIndex& index, int64_t dim, std::optional<int64_t> dim_size,
                         const Context& context) {
  Checks check(op);
  const RowInputs rows{src, index, dim};
  return spec_of_segments(op, rows, check_rows(check, rows, dtypes), dim_size, context);
}

ResultSpec rows_spec(const Checked<ExpandInputs>& checked, std::optional<int64_t> length,
                     const Context& context) {
  const ScatterIndex& index = checked.inputs().index;
  const int axis = checked.specs();
  ResultSpec spec{checked.inputs().segments.dtype, checked.inputs().segments.shape};
  if (length) {
    spec.shape[axis] = *length;
  } else if (index.is_indptr) {
    const int64_t limit = length_limit(spec.shape, axis);
    spec.shape[axis] = std::max<int64_t>(largest_entry(checked.op(), index, limit, context), 0);
  } else {
    checked.checks().min_rank({"index", index.tensor}, 1, "[..., rows]");
    spec.shape[axis] = last_extent(index.tensor);
  }
  return spec;
}

int64_t planned_segments(const Checked<PlanInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context) {
  return count_segments(checked.op(), {checked.inputs().index}, dim_size, max_elements, context);
}

void check_entries(const Checked<PlanInputs>& checked, int64_t segments, const Context& context) {
  const TensorView& index = checked.inputs().index;
  with_engine(group(checked.op(), {index}, index.shape, 0, segments), context, [](Engine&) {});
}

void check_results_and_run(const Checked<PlanInputs>& checked, int64_t segments,
                           const MutableTensorView& plan, const Context& context) {
  Checks check = checked.checks();
  const TensorView& index = checked.inputs().index;
  const TensorView written = plan;
  if (index.rank() != 1) check.fail("index must have one axis, got ", index.shape);
  check.tensor({"plan", written}, {DType::int64});
  check.shape({"plan", written}, {index.shape[0] + segments + 1});
  check.writable({"plan", written}, {{"index", index}});
  with_engine(group(checked.op(), {index}, index.shape, 0, segments), context,
              [&](Engine& engine) { engine.write_plan(plan); });
}

}  // namespace scatter

void scatter_plan(const TensorView& index, std::int64_t segments, const MutableTensorView& plan,
                  const Context& context) {
  using namespace scatter;
  const Checked checked(plan_name, PlanInputs{index});
  check_results_and_run(checked, planned_segments(checked, segments, context), plan, context);
}

}  // namespace tilewright
