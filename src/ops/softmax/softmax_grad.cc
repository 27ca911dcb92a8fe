#include "tilewright/softmax.h"

#include "ops/dispatch.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright {
namespace softmax {
namespace {

/// Returns the summed axis.
int check_factors(Checks& check, const Argument& dy, const Argument& y, int64_t dim) {
  check.tensor(dy, floats);
  check.tensor_like(y, dy);
  check.shape(y, dy->shape, dy);
  return check.axis(dim, dy);
}

ResultSpec spec_for(Result result, const TensorView& dy, int axis) {
  if (result == Result::gradient) return {dy.dtype, dy.shape};
  return {DType::float32, without(dy.shape, axis)};
}

/// How many trailing axes the vectors run along; none if they run along the summed axis.
int inner_axes(const TensorView& dy, const TensorView& y, const TensorView& out, int axis) {
  const auto elements = [&](int axes) {
    return product(slice(y.shape, y.rank() - axes, y.rank()));
  };
  const int trailing = y.rank() - axis - 1;
  const bool dense_along_sum = y.shape[axis] == 0 || (y.shape[axis] > 1 && y.strides[axis] == 1);
  if (elements(trailing) == 1 || dense_along_sum) return 0;
  const auto is_dense_in_all = [&](int axes) {
    return has_dense_tail(dy, axes) && has_dense_tail(y, axes) && has_dense_tail(out, axes);
  };
  int axes = 1;
  while (axes < trailing && (elements(axes) == 1 || is_dense_in_all(axes + 1))) ++axes;
  return axes;
}

Problem arrange(Result result, const TensorView& dy, const TensorView& y,
                const MutableTensorView& out, int axis) {
  const int outer_axes = dy.rank() - 1 - inner_axes(dy, y, out, axis);

  // Sums are independent, so visit them in the order of memory: [B, H, S, d] is often a transpose.
  const Dims others = without(all_axes(dy.rank()), axis);
  Dims order;
  for (const int64_t rank : axes_by_stride(slice(without(dy.strides, axis), 0, outer_axes))) {
    order.push_back(others[static_cast<int>(rank)]);
  }
  order = joined(appended(order, axis), slice(others, outer_axes, others.size()));

  Dims out_order = order;
  if (result == Result::front) {
    out_order = without(order, outer_axes);
    for (int i = 0; i < out_order.size(); ++i) out_order[i] -= out_order[i] > axis ? 1 : 0;
  }
  const TensorView arranged = permuted(dy, order);
  const Shape shape{product(slice(arranged.shape, 0, outer_axes)), dy.shape[axis],
                    product(slice(arranged.shape, outer_axes + 1, dy.rank()))};
  return {result, shape, outer_axes, arranged, permuted(y, order), permuted(out, out_order)};
}

void check_and_run(Result result, const TensorView& dy, const TensorView& y,
                   const MutableTensorView& out, int dim, const Context& context) {
  Checks check(op_name(result));
  const TensorView written = out;
  const int axis = check_factors(check, {"dy", dy}, {"y", y}, dim);
  const ResultSpec spec = spec_for(result, dy, axis);
  check.tensor({"out", written}, {spec.dtype});
  check.shape({"out", written}, spec.shape, {"dy", dy});
  if (result == Result::gradient) {
    check.writable({"out", written}, {{"y", y}}, Argument{"dy", dy});
  } else {
    check.writable({"out", written}, {{"dy", dy}, {"y", y}});
  }
  if (element_count(out) == 0) return;
  const Problem problem = arrange(result, dy, y, out, axis);
  dispatch(op_name(result), out.device, context, [&](auto& call) { run(call, problem); });
}

}  // namespace

ResultSpec check_inputs(Checks& check, Result result, const Argument& dy, const Argument& y,
                        int64_t dim) {
  return spec_for(result, dy.view, check_factors(check, dy, y, dim));
}

ResultSpec result_spec(Result result, const TensorView& dy, const TensorView& y, int64_t dim) {
  Checks check(op_name(result));
  return check_inputs(check, result, {"dy", dy}, {"y", y}, dim);
}

}  // namespace softmax

void softmax_grad_front(const TensorView& dy, const TensorView& y, const MutableTensorView& out,
                        int dim, const Context& context) {
  softmax::check_and_run(softmax::Result::front, dy, y, out, dim, context);
}

void softmax_grad(const TensorView& dy, const TensorView& y, const MutableTensorView& out, int dim,
                  const Context& context) {
  softmax::check_and_run(softmax::Result::gradient, dy, y, out, dim, context);
}

}  // namespace tilewright
