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
    case ScaleRounding::rceil:  // Round up if the largest value would saturate.
      return f > std::ldexp(element.decode(element.max_code()), -element.max_exponent());
    case ScaleRounding::even:  // Round up if f becomes 2 at the element's precision.
      return f >= 2 - std::ldexp(0.5, -element.mantissa_bits);
  }
  return false;
}

/// A block's scale byte, and what its values are divided by.
struct BlockScale {
  int byte;
  double divisor;
};

BlockScale power_of_two_scale(double largest, const FloatFormat& element, ScaleRounding rounding) {
  int byte = 0;
  if (largest > 0) {
    const int e = std::ilogb(largest);
    const int up = rounds_scale_up(std::ldexp(largest, -e), element, rounding) ? 1 : 0;
    byte = std::clamp(e - element.max_exponent() + scale_bias + up, 0, nan_scale - 1);
  }
  return {byte, scale_value(ScaleType::e8m0, byte)};
}

/// Rounds as PyTorch's arithmetic does: first to float32, and then to `dtype`.
double rounded(double value, DType dtype) {
  const double single = static_cast<float>(value);
  if (dtype == DType::float32) return single;
  const FloatFormat format = dtype == DType::float16 ? formats::float16 : formats::bfloat16;
  return format.decode(format.encode(single));
}

/// Chooses one matrix's scales with the arithmetic of the compressed-tensors library. That
/// library's *global scale* divides the stored values, so it is the reciprocal of our tensor scale.
class TwoLevelScales {
 public:
  TwoLevelScales(double largest, const FloatFormat& element, DType dtype)
      : largest_element_(element.decode(element.max_code())), dtype_(dtype) {
    if (largest == 0) return;
    const double range = largest_element_ * formats::e4m3.decode(formats::e4m3.max_code());
    const auto global_scale = [&] { return rounded(rounded(1 / largest, dtype_) * range, dtype_); };
    global_ = global_scale();
    if (std::isfinite(global_) && std::isfinite(rounded(range / global_, dtype_))) return;

    // Here compressed-tensors would lose the small values or turn the largest into Inf, so we
    // depart from it and compute in float32.
    dtype_ = DType::float32;
    global_ = std::clamp(global_scale(), range * 0x1.00002p-128, 0x1p126);
  }

  float tensor_scale() const { return static_cast<float>(1 / global_); }

  BlockScale block_scale(double largest) const {
    const double wanted = static_cast<float>(global_ * rounded(largest / largest_element_, dtype_));
    std::uint32_t byte = formats::e4m3.encode(wanted, /*saturate=*/true);
    if (byte == 0) byte = formats::e4m3.encode(0.125);
    return {static_cast<int>(byte), static_cast<float>(formats::e4m3.decode(byte) / global_)};
  }

 private:
  double largest_element_;
  DType dtype_;
  double global_ = 1;
};

/// The largest magnitude of each block, or NaN if it holds a NaN or an Inf.
Array<double> largest_of_blocks(const Array<double>& x, int64_t rows, int64_t k, MXFormat format) {
  Array<double> largest(rows * block_count(format, k));
  for (int64_t i = 0; i < x.size(); ++i) {
    double& own = largest[(i / k * block_count(format, k)) + (i % k / describe(format).block)];
    own = std::isfinite(x[i]) && !std::isnan(own) ? std::max(own, std::abs(x[i])) : NAN;
  }
  return largest;
}

/// Returns the scale of every block, and fills `tensor_scales` if the format has them.
Array<BlockScale> choose_scales(const Array<double>& largest, const Format& format, DType dtype,
                                ScaleRounding rounding, Array<float>& tensor_scales) {
  Array<BlockScale> scales(largest.size());
  switch (format.scale) {
    case ScaleType::e8m0:
      for (int64_t i = 0; i < largest.size(); ++i) {
        scales[i] = std::isnan(largest[i])
                        ? BlockScale{nan_scale, NAN}
                        : power_of_two_scale(largest[i], format.element, rounding);
      }
      break;
    case ScaleType::e4m3:
      for (int64_t matrix = 0; matrix < tensor_scales.size(); ++matrix) {
        const int64_t count = largest.size() / tensor_scales.size();
        const Range blocks{matrix * count, (matrix + 1) * count};
        double of_matrix = 0;  // fmax ignores the NaN of a block that is not finite.
        for (int64_t i = blocks.begin; i < blocks.end; ++i) {
          of_matrix = std::fmax(of_matrix, largest[i]);
        }
        const TwoLevelScales rule(of_matrix, format.element, dtype);
        tensor_scales[matrix] = rule.tensor_scale();
        for (int64_t i = blocks.begin; i < blocks.end; ++i) {
          scales[i] = std::isnan(largest[i]) ? BlockScale{0x7f, NAN} : rule.block_scale(largest[i]);
        }
      }
      break;
  }
  return scales;
}

std::uint32_t element_code(double value, double divisor, const Format& format) {
  double quotient = value / divisor;
  switch (format.scale) {
    case ScaleType::e8m0: break;  // The quotient is exact.
    case ScaleType::e4m3:  // compressed-tensors divides in float32, and drops the sign of -0.
      quotient = static_cast<float>(quotient) + 0.0F;
      break;
  }
  return format.element.encode(quotient, /*saturate=*/true);
}

}  // namespace

QuantizedBytes quantize_reference(const TensorView& x_view, MXFormat format_name,
                                  ScaleRounding rounding) {
  const Format format = describe(format_name);
  const QuantizedSpec spec = quantized_spec(x_view, format_name);
  QuantizedBytes out{Array<std::uint8_t>(product(spec.data.shape)),
                     Array<std::uint8_t>(product(spec.scale.shape)),
                     Array<float>(spec.tensor_scale ? product(spec.tensor_scale->shape) : 0)};
  const Array<double> x = to_doubles(x_view);
  const int64_t k = x_view.shape[x_view.rank() - 1];
  const int64_t rows = product(slice(x_view.shape, 0, x_view.rank() - 1));
  const Array<BlockScale> scales = choose_scales(largest_of_blocks(x, rows, k, format_name), format,
                                                 x_view.dtype, rounding, out.tensor_scale);
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t row = i / k;
    const int64_t block = (row * block_count(format_name, k)) + (i % k / format.block);
    out.scale[block] = static_cast<std::uint8_t>(scales[block].byte);
    if (std::isnan(scales[block].divisor)) continue;
    const int64_t bit = i % k * format.bits();
    out.data[(row * data_bytes(format_name, k)) + (bit / 8)] |=
        static_cast<std::uint8_t>(element_code(x[i], scales[block].divisor, format) << (bit % 8));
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
