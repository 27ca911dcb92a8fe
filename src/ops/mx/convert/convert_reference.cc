// The specification of mx_quantize and mx_dequantize.
#include <algorithm>
#include <limits>

#include "ops/mx/convert/convert.h"

namespace tilewright::mx {
namespace {

Array<double> to_bytes(TensorView view) {
  view.dtype = DType::uint8;
  return to_doubles(view);
}

double scale_value(ScaleType type, int byte) {
  switch (type) {
    case ScaleType::e8m0:
      return byte == nan_scale ? std::numeric_limits<double>::quiet_NaN()
                               : std::ldexp(1.0, byte - scale_bias);
    case ScaleType::e4m3: return formats::e4m3.decode(static_cast<std::uint32_t>(byte));
  }
  __builtin_unreachable();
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
  const Format format = describe(t.format);
  const Dims shape = logical_shape(t);
  const int64_t k = shape[shape.size() - 1];
  const Array<double> data = to_bytes(t.data);
  const Array<double> scales = to_bytes(used_scales(t));
  const std::optional<TensorView> given = row_scales(t);
  const Array<double> tensor_scales = given ? to_doubles(*given) : Array<double>(0);

  Array<double> values(product(shape));
  for (int64_t i = 0; i < values.size(); ++i) {
    const int64_t row = i / k;
    const int64_t bit = i % k * format.bits();
    const auto byte = static_cast<std::uint32_t>(data[(row * data_bytes(t.format, k)) + (bit / 8)]);
    const std::uint32_t code = (byte >> (bit % 8)) & ((1U << format.bits()) - 1);
    const double scale = scales[(row * block_count(t.format, k)) + (i % k / format.block)];
    const double exact = format.element.decode(code) *
                         scale_value(format.scale, static_cast<int>(scale)) *
                         (given ? tensor_scales[row] : 1);
    values[i] = static_cast<float>(exact);  // A value is the nearest float32, which may be Inf.
  }
  return values;
}

}  // namespace tilewright::mx
