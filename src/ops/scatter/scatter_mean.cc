#include <algorithm>

#include "core/build.h"
#include "core/rows.h"
#include "ops/scatter/scatter.h"

namespace tilewright {
namespace scatter {
namespace {

/// The axis of src that the index's first axis lines up with.
int first_index_axis(const TensorView& index, int axis) { return index.rank() == 1 ? axis : 0; }

/// Returns the scattered axis.
int check_inputs(Checks& check, const TensorView& src, const TensorView& index, int64_t dim) {
  check.tensor({"src", src}, floats);
  check.tensor({"index", index}, indices);
  const int axis = check.axis(dim, {"src", src});
  const int first = first_index_axis(index, axis);
  bool fits = first + index.rank() <= src.rank();
  for (int i = 0; fits && i < index.rank(); ++i) {
    fits = index.shape[i] == 1 || index.shape[i] == src.shape[first + i];
  }
  if (!fits && index.rank() == 1) {
    check.fail("index must have shape [", src.shape[axis], "] to match dim ", dim, " of src ",
               src.shape, ", got ", index.shape);
  }
  if (!fits) {
    check.fail("index must have a shape that broadcasts to the leading axes of src ", src.shape,
               ", got ", index.shape);
  }
  return axis;
}

Problem arrange(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                int axis, const ScatterOptions& options) {
  // Strides decide what is shared, so an index that the caller has expanded is as fast as a 1-D
  // one.
  const TensorView full = broadcast_index(index, src.shape, axis);
  const auto shares_index = [&](int64_t i) {
    return full.strides[static_cast<int>(i)] == 0 || full.shape[static_cast<int>(i)] == 1;
  };
  int row_begin = src.rank();
  while (row_begin > axis + 1 && shares_index(row_begin - 1)) --row_begin;

  const Dims batch_axes = without(all_axes(row_begin), axis);
  const Dims index_axes = appended(batch_axes, axis);
  const Dims order = joined(index_axes, slice(all_axes(src.rank()), row_begin, src.rank()));
  const bool one_index = std::ranges::all_of(batch_axes, shares_index);
  const Dims listed = one_index ? Dims{axis} : index_axes;
  const TensorView numbered(nullptr, index.dtype, index.shape);
  return {
      .shape = {.batches = product(permuted(src, batch_axes).shape),
                .length = src.shape[axis],
                .width = product(slice(src.shape, row_begin, src.rank())),
                .segments = out.shape[axis]},
      .batch_axes = batch_axes.size(),
      .src = permuted(src, order),
      .index = permuted(full, listed),
      .given_index = index,
      .given_strides = permuted(broadcast_index(numbered, src.shape, axis), listed).strides,
      .out = permuted(out, order),
      .options = options,
  };
}

[[noreturn]] void fail_on_bad_index(const Checks& check, const TensorView& index,
                                    int64_t segments) {
  const TensorView distinct = unbroadcast(index);  // the first bad position is at 0 along those
  const Rows elements(distinct, distinct.rank());
  auto cursor = elements.from<std::byte>(0);
  for (int64_t i = 0, count = element_count(distinct); i < count; ++i) {
    const int64_t value =
        with_index_type(index.dtype, [&]<class T>() -> int64_t { return read<T>(cursor.next()); });
    if (value >= 0 && value < segments) continue;
    check.bad_index(unravel(i, distinct.shape), value, segments);
  }
  check.fail<IndexError>("index must not change during the call");
}

int64_t largest_index(const Checks& check, const TensorView& index, int64_t limit,
                      const Context& context) {
  if constexpr (has_cuda) {
    if (is_gpu(index.device)) return largest_index_on_cuda(index, limit, context);
  }
  const int64_t largest = largest_index_on_cpu(index, context);
  if (largest >= limit) fail_on_bad_index(check, index, limit);
  return largest;
}

}  // namespace

TensorView broadcast_index(const TensorView& index, const Dims& src_shape, int axis) {
  TensorView full(index.data, index.dtype, src_shape, src_shape, index.device);
  for (int i = 0; i < full.rank(); ++i) {
    const int own = i - first_index_axis(index, axis);
    full.strides[i] =
        own >= 0 && own < index.rank() && index.shape[own] > 1 ? index.strides[own] : 0;
  }
  return full;
}

ResultSpec mean_result_spec(const TensorView& src, const TensorView& index, int64_t dim,
                            std::optional<int64_t> dim_size, const Context& context) {
  Checks check(mean_name);
  const int axis = check_inputs(check, src, index, dim);
  ResultSpec spec{src.dtype, src.shape};
  const int64_t limit = max_elements / std::max<int64_t>(product(without(src.shape, axis)), 1);
  if (dim_size) {
    if (*dim_size < 0 || *dim_size >= limit) {
      check.fail("dim_size must be in [0, ", limit, "), got ", *dim_size);
    }
    spec.shape[axis] = *dim_size;
  } else {
    spec.shape[axis] = largest_index(check, index, limit, context) + 1;
  }
  return spec;
}

}  // namespace scatter

void scatter_mean(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                  int dim, const ScatterOptions& options, const Context& context) {
  Checks check(scatter::mean_name);
  const int axis = scatter::check_inputs(check, src, index, dim);
  const TensorView written = out;
  check.tensor_like({"out", written}, {"src", src});
  Dims expected = src.shape;
  if (out.rank() == src.rank()) expected[axis] = out.shape[axis];
  if (out.shape != expected) {
    check.fail("out must have the shape of src ", src.shape, " except along dim ", dim, ", got ",
               out.shape);
  }
  check.writable({"out", written}, {{"src", src}, {"index", index}});

  if (element_count(out) == 0 && element_count(index) == 0) return;
  const scatter::Problem problem = scatter::arrange(src, index, out, axis, options);
  if constexpr (has_cuda) {
    if (is_gpu(out.device)) return scatter::mean_on_cuda(problem, context);
  }
  if (!scatter::mean_on_cpu(problem, context)) {
    scatter::fail_on_bad_index(check, index, problem.shape.segments);
  }
}

}  // namespace tilewright
