// mx_matmul, between the public function and the back ends.
#pragma once

#include <variant>

#include "core/reference.h"
#include "ops/back_ends.h"
#include "ops/mx/format/tensor_checks.h"

namespace tilewright::mx {

inline constexpr const char* matmul_name = "mx_matmul";

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};

using Activations = std::variant<TensorView, MXTensor>;

struct MatmulInputs {
  Activations a;
  MXTensor b;
  MatmulOptions options;
};

/// The shape that the activations stand for, [..., K], whether they are packed or not.
Dims activations_shape(const Activations& a);

/// Checks the inputs, and returns the shape of the result.
Dims matmul_result_shape(const MatmulInputs& inputs);

/// mx_matmul for either kind of activations.
void matmul(const MatmulInputs& inputs, const MutableTensorView& out, const Context& context);

void run_matmul(cpu::Call& call, const MatmulInputs& inputs, const Shape& shape,
                const MutableTensorView& out);

void run_matmul(cuda::Call& call, const MatmulInputs& inputs, const Shape& shape,
                const MutableTensorView& out);

Array<Sum> matmul_reference(const MatmulInputs& inputs);

}  // namespace tilewright::mx
