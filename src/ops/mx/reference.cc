#include <algorithm>
#include <limits>

#include "ops/mx/backward.h"

namespace tilewright::mx {
namespace {

Array<double> to_bytes(TensorView view) {
  view.dtype = DType::uint8;
  return to_doubles(view);
}

/// Whether a block whose largest magnitude is f * 2^e, with 1 <= f < 2, takes the next larger
/// scale.
bool rounds_scale_up(double f, const FloatFormat& element, ScaleRounding rounding) {
  switch (rounding) {
    case ScaleRounding::floor: return false;
    case ScaleRounding::ceil: return f > 1;
    case ScaleRounding::rceil:  // if it would saturate
      return f > std::ldexp(element.decode(element.max_code()), -element.max_exponent());
    case ScaleRounding::even:  // if it rounds to 2 at the element's precision
      return f >= 2 - std::ldexp(0.5, -element.mantissa_bits);
  }
  return false;
}

int scale_byte(double largest, const FloatFormat& element, ScaleRounding rounding) {
  if (largest == 0) return 0;
  const int e = std::ilogb(largest);
  const int up = rounds_scale_up(std::ldexp(largest, -e), element, rounding) ? 1 : 0;
  return std::clamp(e - element.max_exponent() + scale_bias + up, 0, nan_scale - 1);
}

}  // namespace

QuantizedBytes quantize_reference(const TensorView& x_view, MXFormat format,
                                  ScaleRounding rounding) {
  const FloatFormat element = element_format(format);
  const Array<double> x = to_doubles(x_view);
  const int64_t k = x_view.shape[x_view.rank() - 1];
  const int64_t rows = product(slice(x_view.shape, 0, x_view.rank() - 1));
  QuantizedBytes out{Array<std::uint8_t>(rows * data_bytes(format, k)),
                     Array<std::uint8_t>(rows * block_count(k))};
  for (int64_t block = 0; block < out.scale.size(); ++block) {
    const int64_t row = block / block_count(k);
    const Range cols = nth_part(block % block_count(k), block_size, k);
    double largest = 0;
    bool finite = true;
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      largest = std::max(largest, std::abs(x[(row * k) + col]));
      finite = finite && std::isfinite(x[(row * k) + col]);
    }
    const int scale = finite ? scale_byte(largest, element, rounding) : nan_scale;
    out.scale[block] = static_cast<std::uint8_t>(scale);
    for (int64_t col = cols.begin; finite && col < cols.end; ++col) {
      const std::uint32_t code =
          element.encode(std::ldexp(x[(row * k) + col], scale_bias - scale), /*saturate=*/true);
      const int64_t bit = col * element.bits();
      out.data[(row * data_bytes(format, k)) + (bit / 8)] |=
          static_cast<std::uint8_t>(code << (bit % 8));
    }
  }
  return out;
}

Array<double> dequantize_reference(const MXTensor& t) {
  const FloatFormat element = element_format(t.format);
  const Dims shape = logical_shape(t);
  const int64_t k = shape[shape.size() - 1];
  const Array<double> data = to_bytes(t.data);
  const Array<double> scales = to_bytes(narrowed(t.scale, block_count(k)));

  Array<double> values(product(shape));
  for (int64_t i = 0; i < values.size(); ++i) {
    const int64_t row = i / k;
    const int64_t bit = i % k * element.bits();
    const auto byte = static_cast<std::uint32_t>(data[(row * data_bytes(t.format, k)) + (bit / 8)]);
    const std::uint32_t code = (byte >> (bit % 8)) & ((1U << element.bits()) - 1);
    const auto scale = static_cast<int>(scales[(row * block_count(k)) + (i % k / block_size)]);
    const double value = std::ldexp(element.decode(code), scale - scale_bias);
    if (scale == nan_scale) {
      values[i] = std::numeric_limits<double>::quiet_NaN();
    } else if (std::abs(value) > std::numeric_limits<float>::max()) {  // values are float32
      values[i] = std::copysign(std::numeric_limits<double>::infinity(), value);
    } else {
      values[i] = value;
    }
  }
  return values;
}

Array<Sum> matmul_reference(const MatmulInputs& inputs) {
  const auto* plain = std::get_if<TensorView>(&inputs.a);
  const Array<double> a =
      plain != nullptr ? to_doubles(*plain) : dequantize_reference(std::get<MXTensor>(inputs.a));
  const Array<double> b = dequantize_reference(inputs.b);
  const int64_t columns = logical_shape(inputs.b)[0];
  const int64_t depth = logical_shape(inputs.b)[1];
  const Array<double> bias =
      inputs.options.bias ? to_doubles(*inputs.options.bias) : Array<double>(columns);

  Array<Sum> out(product(matmul_result_shape(inputs)));
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t m = i / columns;
    const int64_t n = i % columns;
    Sum sum;
    for (int64_t k = 0; k < depth; ++k) sum.add(a[(m * depth) + k] * b[(n * depth) + k]);
    sum.add(bias[n]);
    out[i] = sum;
  }
  return out;
}

ReferenceGradients backward_reference(const TensorView& grad_view, const MXTensor& b_tensor) {
  const Array<double> grad = to_doubles(grad_view);
  const Array<double> b = dequantize_reference(b_tensor);
  const int64_t rows = product(slice(grad_view.shape, 0, grad_view.rank() - 1));
  const int64_t columns = logical_shape(b_tensor)[0];
  const int64_t depth = logical_shape(b_tensor)[1];

  ReferenceGradients out{Array<Sum>(rows * depth), Array<Sum>(columns)};
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < columns; ++n) {
      const double g = grad[(m * columns) + n];
      out.bias[n].add(g);
      for (int64_t k = 0; k < depth; ++k) out.a[(m * depth) + k].add(g * b[(n * depth) + k]);
    }
  }
  return out;
}

}  // namespace tilewright::mx
