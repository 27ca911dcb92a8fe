#pragma once

#include "cuda/rows.h"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx {

// Eight lanes take a stretch of a row. Each converts a few octets, eight neighbouring elements, so
// four neighbouring lanes hold a block, and one access of the eight covers whole cache lines.
inline constexpr int octet = 8;
inline constexpr int convert_items = 4;
inline constexpr int convert_step = 8 * octet;
inline constexpr int convert_stretch = convert_items * convert_step;
inline constexpr int convert_threads = 256;

struct ConvertArgs {
  cuda::Rows values;
  cuda::Rows data;
  cuda::Rows scale;
  int64_t rows;
  int64_t k;
  cuda::Divisor padded_k;  ///< Whole stretches.
  bool aligned;            ///< Whether a whole octet of `values` or `data` can move at once.
  int scale_carry;         ///< For quantising.
};

cuda::Kernel<ConvertArgs> quantize_kernel(DType dtype, MXFormat format);
cuda::Kernel<ConvertArgs> dequantize_kernel(DType dtype, MXFormat format);

}  // namespace tilewright::mx
