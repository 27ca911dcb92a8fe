// The GPU's kernels for mx_quantize and mx_dequantize.
#pragma once

#include "cuda/rows.h"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx::on_cuda {

// Each group of eight lanes converts a *stretch* of a row, and each lane a few *octets*, which are
// eight consecutive elements. So two or four neighbouring lanes hold a block, and the eight lanes
// together access whole cache lines.
inline constexpr int octet = 8;
inline constexpr int convert_items = 4;
inline constexpr int convert_step = 8 * octet;
inline constexpr int convert_stretch = convert_items * convert_step;
inline constexpr int convert_threads = 256;

/// Rows of values, and of the codes and block scales that stand for them.
struct ConvertedRows {
  cuda::Rows values;
  cuda::Rows data;
  cuda::Rows scale;
  int64_t count;
  int64_t k;
  cuda::Divisor padded_k;  ///< `k` rounded up to whole stretches.
  bool aligned;            ///< Whether a whole octet of `values` or `data` can move at once.
};

/// What the kernels that run before `quantize` find out about a matrix. It must start as zeros.
struct MatrixScale {
  std::uint32_t largest;  ///< The bits of the largest magnitude in its finite blocks.
  GlobalScale global;
};

struct QuantizeArgs {
  ConvertedRows rows;
  int scale_carry;            ///< For e8m0 scales.
  MatrixScale* matrices;      ///< For a format with a tensor scale.
  cuda::Divisor matrix_rows;  ///< How many of `rows` make a matrix.
};

struct TensorScaleArgs {
  MatrixScale* matrices;
  float* tensor_scales;
  int64_t count;
  float range;
};

struct DequantizeArgs {
  ConvertedRows rows;
  cuda::Rows tensor_scale;  ///< A float for each row, in a format that has them.
};

// A format with a tensor scale runs the next three kernels in turn. Other formats run only the
// third.
cuda::Kernel<QuantizeArgs> largest_magnitude_kernel(DType dtype, MXFormat format);
cuda::Kernel<TensorScaleArgs> tensor_scale_kernel(DType dtype);
cuda::Kernel<QuantizeArgs> quantize_kernel(DType dtype, MXFormat format);

cuda::Kernel<DequantizeArgs> dequantize_kernel(DType dtype, MXFormat format);

}  // namespace tilewright::mx::on_cuda
