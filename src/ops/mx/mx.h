// The MX operators, between the public functions and the back ends.
#pragma once

#include <variant>

#include "core/reference.h"
#include "ops/mx/format.h"

namespace tilewright::mx {

inline constexpr const char* quantize_name = "mx_quantize";
inline constexpr const char* dequantize_name = "mx_dequantize";
inline constexpr const char* matmul_name = "mx_matmul";

struct QuantizedSpec {
  ResultSpec data;
  ResultSpec scale;
};

/// Checks the input.
QuantizedSpec quantized_spec(const TensorView& x, MXFormat format);

void quantize_on_cpu(const TensorView& x, const MutableMXTensor& out, ScaleRounding rounding,
                     const Context& context);
void dequantize_on_cpu(const MXTensor& t, const MutableTensorView& out, const Context& context);

void quantize_on_cuda(const TensorView& x, const MutableMXTensor& out, ScaleRounding rounding,
                      const Context& context);
void dequantize_on_cuda(const MXTensor& t, const MutableTensorView& out, const Context& context);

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

/// [..., K]
Dims activations_shape(const Activations& a);

/// Checks the inputs, and returns the shape of the result.
Dims matmul_result_shape(const MatmulInputs& inputs);

/// mx_matmul for either kind of activations.
void matmul(const MatmulInputs& inputs, const MutableTensorView& out, const Context& context);

void matmul_on_cpu(const MatmulInputs& inputs, const Shape& shape, const MutableTensorView& out,
                   const Context& context);

void matmul_on_cuda(const MatmulInputs& inputs, const Shape& shape, const MutableTensorView& out,
                    const Context& context);

/// Dense, as mx_quantize writes them.
struct QuantizedBytes {
  Array<std::uint8_t> data;
  Array<std::uint8_t> scale;
};

QuantizedBytes quantize_reference(const TensorView& x, MXFormat format, ScaleRounding rounding);
Array<double> dequantize_reference(const MXTensor& t);
Array<Sum> matmul_reference(const MatmulInputs& inputs);

}  // namespace tilewright::mx
