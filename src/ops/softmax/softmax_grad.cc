#include "tilewright/softmax.h"

#include "ops/softmax/softmax.h"

namespace tilewright {
namespace softmax {
namespace {

// With fewer inner elements than this, vectors across them would be mostly empty.
constexpr int64_t min_inner = 16;

/// Returns the summed axis.
int check_inputs(Checks& check, const Argument& dy, const Argument& y, int64_t dim) {
  check.tensor(dy, floats);
  check.tensor_like(y, dy);
  check.shape(y, dy->shape, dy);
  return check.axis(dim, dy);
}

ResultSpec spec_for(Result result, const TensorView& dy, int axis) {
  if (result == Result::gradient) return {dy.dtype, dy.shape};
  return {DType::float32, without(dy.shape, axis)};
}

Problem arrange(Result result, const TensorView& dy, const TensorView& y,
                const MutableTensorView& out, int axis) {
  const int64_t trailing = product(slice(dy.shape, axis + 1, dy.rank()));
  const int outer_axes = trailing < min_inner ? dy.rank() - 1 : axis;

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
                    trailing < min_inner ? 1 : trailing};
  return {result, shape, outer_axes, arranged, permuted(y, order), permuted(out, out_order)};
}

void run(Result result, const TensorView& dy, const TensorView& y, const MutableTensorView& out,
         int dim, const Context& context) {
  Checks check(op_name(result));
  const TensorView written = out;
  const int axis = check_inputs(check, {"dy", dy}, {"y", y}, dim);
  const ResultSpec spec = spec_for(result, dy, axis);
  check.tensor({"out", written}, {spec.dtype});
  check.shape({"out", written}, spec.shape, {"dy", dy});
  if (result == Result::gradient) {
    check.writable({"out", written}, {{"y", y}}, Argument{"dy", dy});
  } else {
    check.writable({"out", written}, {{"dy", dy}, {"y", y}});
  }
  if (element_count(out) > 0) run_on_cpu(arrange(result, dy, y, out, axis), context);
}

}  // namespace

ResultSpec result_spec(Result result, const TensorView& dy, const TensorView& y, int64_t dim) {
  Checks check(op_name(result));
  return spec_for(result, dy, check_inputs(check, {"dy", dy}, {"y", y}, dim));
}

}  // namespace softmax

void softmax_grad_front(const TensorView& dy, const TensorView& y, const MutableTensorView& out,
                        int dim, const Context& context) {
  softmax::run(softmax::Result::front, dy, y, out, dim, context);
}

void softmax_grad(const TensorView& dy, const TensorView& y, const MutableTensorView& out, int dim,
                  const Context& context) {
  softmax::run(softmax::Result::gradient, dy, y, out, dim, context);
}

}  // namespace tilewright
