// mx_quantize and mx_dequantize, between the public functions and the back ends.
#pragma once

#include <numeric>

#include "core/reference.h"
#include "ops/back_ends.h"
#include "ops/checked.h"
#include "ops/mx/format/tensor_checks.h"

namespace tilewright::mx {

inline constexpr const char* quantize_name = "mx_quantize";
inline constexpr const char* dequantize_name = "mx_dequantize";

/// Rows are cut at multiples of this, which is whole blocks in every format.
inline constexpr int64_t conversion_granule = [] {
  int64_t granule = 1;
  for (const MXFormat format : all_formats) granule = std::lcm(granule, describe(format).block);
  return granule;
}();

struct QuantizedSpec {
  ResultSpec data;
  ResultSpec scale;
  std::optional<ResultSpec> tensor_scale = std::nullopt;  ///< If the format has one.
};

/// How many rows share a tensor scale: those of a matrix, or the only one of a vector.
inline int64_t matrix_rows(const TensorView& x) { return x.rank() > 1 ? x.shape[x.rank() - 2] : 1; }

struct QuantizeInputs {
  TensorView x;
};

struct DequantizeInputs {
  MXTensor t;
};

// Each returns the shape that the result must stand for, [..., K].
Dims check_inputs(Checks& check, const QuantizeInputs& inputs);
Dims check_inputs(Checks& check, const DequantizeInputs& inputs);

/// The parts that x needs in `format`. Throws if the format cannot hold rows of that length.
QuantizedSpec quantized_spec(const Checked<QuantizeInputs>& checked, MXFormat format);

/// The same for an `x` that has yet to be checked.
QuantizedSpec quantized_spec(const TensorView& x, MXFormat format);

void check_results_and_run(const Checked<QuantizeInputs>& checked, const MutableMXTensor& out,
                           ScaleRounding rounding, const Context& context);
void check_results_and_run(const Checked<DequantizeInputs>& checked, const MutableTensorView& out,
                           const Context& context);

// An empty `x` reaches a quantiser only if it has tensor scales to write.
void run_quantize(cpu::Call& call, const TensorView& x, const MutableMXTensor& out,
                  ScaleRounding rounding);
void run_dequantize(cpu::Call& call, const MXTensor& t, const MutableTensorView& out);

void run_quantize(cuda::Call& call, const TensorView& x, const MutableMXTensor& out,
                  ScaleRounding rounding);
void run_dequantize(cuda::Call& call, const MXTensor& t, const MutableTensorView& out);

/// The parts that mx_quantize writes, without gaps between their rows.
struct QuantizedBytes {
  Array<std::uint8_t> data;
  Array<std::uint8_t> scale;
  Array<float> tensor_scale{0};  ///< One for each matrix, if the format has them.
};

QuantizedBytes quantize_reference(const TensorView& x, MXFormat format, ScaleRounding rounding);
Array<double> dequantize_reference(const MXTensor& t);

}  // namespace tilewright::mx
