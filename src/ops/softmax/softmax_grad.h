// softmax_grad_front and softmax_grad, between the public functions and the back ends.
#pragma once

#include <cstdint>

#include "core/checks.h"
#include "core/reference.h"
#include "ops/back_ends.h"
#include "tilewright/context.h"

namespace tilewright::softmax {

enum class Result : std::uint8_t { front, gradient };

constexpr const char* op_name(Result result) {
  return result == Result::front ? "softmax_grad_front" : "softmax_grad";
}

/// The tensors as [outer, length, inner], summed along the middle.
struct Shape {
  int64_t outer;
  int64_t length;
  int64_t inner;  ///< 1 where the sums run along rows.
};

/// Checked arguments, as back ends get them. Each has `outer_axes` axes, then the summed axis, and
/// then the inner axes. The `out` of softmax_grad_front lacks the summed axis.
struct Problem {
  Result result;
  Shape shape;
  int outer_axes;
  TensorView dy;
  TensorView y;
  MutableTensorView out;
};

/// Checks the inputs, and returns the dtype and shape that the result must have.
ResultSpec check_inputs(Checks& check, Result result, const Argument& dy, const Argument& y,
                        int64_t dim);

/// Does the same for a caller that has no other checks to make, such as that of a reference.
ResultSpec result_spec(Result result, const TensorView& dy, const TensorView& y, int64_t dim);

void run(cpu::Call& call, const Problem& problem);
void run(cuda::Call& call, const Problem& problem);

Array<Sum> reference(Result result, const TensorView& dy, const TensorView& y, int dim);

}  // namespace tilewright::softmax
