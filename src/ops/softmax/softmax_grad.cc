// The public softmax_grad_front and softmax_grad: their checks, and the order of axes that the back
// ends get.
#include "tilewright/softmax.h"

#include "ops/dispatch.h"
#include "ops/softmax/softmax_checked.h"

namespace tilewright {
namespace softmax {
namespace {

/// Returns how many trailing axes a kernel's SIMD vectors run along. That is 0 if they run along
/// the summed axis instead.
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

}  // namespace

void check_results_and_run(const Checked<Inputs>& checked, const MutableTensorView& out,
                           const Context& context) {
  Checks check = checked.checks();
  const auto& [result, dy, y, dim] = checked.inputs();
  const ResultSpec& spec = checked.specs();
  const TensorView written = out;
  check.tensor({"out", written}, {spec.dtype});
  check.shape({"out", written}, spec.shape, {"dy", dy});
  if (result == Result::gradient) {
    check.writable({"out", written}, {{"y", y}}, Argument{"dy", dy});
  } else {
    check.writable({"out", written}, {{"dy", dy}, {"y", y}});
  }
  if (element_count(out) == 0) return;
  const Problem problem = arrange(result, dy, y, out, checked.inputs().axis());
  dispatch(checked.op(), out.device, context, [&](auto& call) { run(call, problem); });
}

ResultSpec check_inputs(Checks& check, Result result, const Argument& dy, const Argument& y,
                        int64_t dim) {
  check.tensor(dy, floats);
  check.tensor_like(y, dy);
  check.shape(y, dy->shape, dy);
  const int axis = check.axis(dim, dy);
  if (result == Result::gradient) return {dy->dtype, dy->shape};
  return {DType::float32, without(dy->shape, axis)};
}

ResultSpec check_inputs(Checks& check, const Inputs& inputs) {
  return check_inputs(check, inputs.result, {"dy", inputs.dy}, {"y", inputs.y}, inputs.dim);
}

ResultSpec result_spec(Result result, const TensorView& dy, const TensorView& y, int64_t dim) {
  Checks check(op_name(result));
  return check_inputs(check, result, {"dy", dy}, {"y", y}, dim);
}

}  // namespace softmax

void softmax_grad_front(const TensorView& dy, const TensorView& y, const MutableTensorView& out,
                        int dim, const Context& context) {
  const softmax::Inputs inputs{softmax::Result::front, dy, y, dim};
  check_results_and_run(Checked(op_name(inputs.result), inputs), out, context);
}

void softmax_grad(const TensorView& dy, const TensorView& y, const MutableTensorView& out, int dim,
                  const Context& context) {
  const softmax::Inputs inputs{softmax::Result::gradient, dy, y, dim};
  check_results_and_run(Checked(op_name(inputs.result), inputs), out, context);
}

}  // namespace tilewright
