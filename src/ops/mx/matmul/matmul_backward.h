// mx_matmul_backward, between the public function and the back ends.
#pragma once

#include "ops/back_ends.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx {

inline constexpr const char* backward_name = "mx_matmul_backward";

struct GradientShapes {
  Dims a;
  Dims bias;
};

// A gradient without elements never reaches a back end: `out` leaves it out.
void run_backward(cpu::Call& call, const TensorView& grad, const MXTensor& b, const Shape& shape,
                  const MatmulGradients& out);
void run_backward(cuda::Call& call, const TensorView& grad, const MXTensor& b, const Shape& shape,
                  const MatmulGradients& out);

struct ReferenceGradients {
  Array<Sum> a;
  Array<Sum> bias;
};

ReferenceGradients backward_reference(const TensorView& grad, const MXTensor& b);

}  // namespace tilewright::mx
