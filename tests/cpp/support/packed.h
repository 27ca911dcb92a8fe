#pragma once

#include "ops/mx/mx.h"
#include "support/tensor.h"

namespace tilewright::test {

inline constexpr auto all_formats = {MXFormat::e4m3, MXFormat::e5m2, MXFormat::e2m1};

struct Packed {
  Packed(MXFormat element, const Dims& rows, int64_t length, Random& random, Tensor::Use use,
         int64_t spare_scales)
      : data(DType::uint8, appended(rows, mx::data_bytes(element, length)), random, use),
        scale(DType::uint8, appended(rows, mx::block_count(length) + spare_scales), random, use),
        view{data, scale, element, length} {}

  Tensor data;
  Tensor scale;
  MutableMXTensor view;
};

/// Finite elements, random padding nibbles and scales around 1, with NaN in any spare scale bytes.
inline Packed random_packed(MXFormat format, const Dims& rows, int64_t k, Random& random) {
  Packed packed(format, rows, k, random, Tensor::Use::output, random.between(0, 1));
  const int64_t largest = format == MXFormat::e2m1 ? 127 : mx::element_format(format).max_code();
  packed.data.fill([&](int64_t) {
    return static_cast<double>(random.between(0, largest) + random.pick({0, 128}));
  });
  const int64_t columns = packed.scale.view().shape[rows.size()];
  const int middle = mx::scale_bias - mx::element_format(format).max_exponent();
  packed.scale.fill([&](int64_t i) {
    return static_cast<double>(i % columns < mx::block_count(k) ? middle + random.between(-2, 1)
                                                                : 255);
  });
  return packed;
}

}  // namespace tilewright::test
