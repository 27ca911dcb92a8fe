// MX tensors for tests, in random layouts.
#pragma once

#include "ops/mx/convert/convert.h"
#include "support/tensor.h"

namespace tilewright::test {

inline constexpr auto all_formats = {MXFormat::e4m3, MXFormat::e5m2, MXFormat::e2m1,
                                     MXFormat::nvfp4};

/// Most often one of four bits, as weights are.
inline MXFormat random_weight_format(Random& random) {
  const MXFormat first = random.pick(all_formats);
  return mx::describe(first).bits() == 4 ? first : random.pick(all_formats);
}

/// The longest row, of at most `k` elements, that a format allows.
inline int64_t allowed_length(MXFormat format, int64_t k) {
  const mx::Format description = mx::describe(format);
  return description.allows_partial_block ? k : round_down(k, description.block);
}

/// The shortest such row of at least `k`, for a test that means to pass some boundary.
inline int64_t allowed_length_from(MXFormat format, int64_t k) {
  return allowed_length(format, k) == k ? k : round_up(k, mx::describe(format).block);
}

/// The scale byte that means 1.
inline int unit_scale_of(MXFormat format) {
  return mx::describe(format).scale == mx::ScaleType::e8m0 ? mx::scale_bias : 0x38;
}

/// A scale byte that means NaN.
inline int nan_scale_of(MXFormat format) {
  return mx::describe(format).scale == mx::ScaleType::e8m0 ? mx::nan_scale : 0x7f;
}

/// The shape of a tensor scale with one number for each matrix.
inline Dims one_for_each_matrix(const Dims& rows) {
  return rows.size() == 0 ? rows : appended(slice(rows, 0, rows.size() - 1), 1);
}

struct Packed {
  /// A format with a tensor scale gets one of `tensor_scale_shape`, by default one for each matrix.
  Packed(MXFormat format, const Dims& rows, int64_t length, Random& random, Tensor::Use use,
         int64_t spare_scales, const std::optional<Dims>& tensor_scale_shape = std::nullopt)
      : data(DType::uint8, appended(rows, mx::data_bytes(format, length)), random, use),
        scale(DType::uint8, appended(rows, mx::block_count(format, length) + spare_scales), random,
              use),
        view{data, scale, format, length} {
    if (!mx::describe(format).has_tensor_scale) return;
    view.tensor_scale = MutableTensorView(tensor_scale.emplace(
        DType::float32, tensor_scale_shape.value_or(one_for_each_matrix(rows)), random, use));
  }

  Tensor data;
  Tensor scale;
  std::optional<Tensor> tensor_scale;
  MutableMXTensor view;
};

/// Finite values around 1 in size, with random padding nibbles and NaN in any spare scale bytes. A
/// tensor scale is a single number, or one for each matrix, or one for each row.
inline Packed random_packed(MXFormat format, const Dims& rows, int64_t k, Random& random) {
  const mx::Format description = mx::describe(format);
  // An aligned layout keeps the two scales of 32 NVFP4 elements aligned.
  const int64_t spare = random.layout == Layout::aligned ? mx::block_count(format, 32) : 1;
  Packed packed(format, rows, k, random, Tensor::Use::output, random.between(0, 1) * spare,
                description.has_tensor_scale
                    ? random.pick({Dims{}, one_for_each_matrix(rows), rows})
                    : Dims{});
  const int64_t largest = description.bits() == 4 ? 127 : description.element.max_code();
  packed.data.fill([&](int64_t) {
    return static_cast<double>(random.between(0, largest) + random.pick({0, 128}));
  });
  const int64_t columns = packed.scale.view().shape[rows.size()];
  const auto random_scale = [&] {
    return description.scale == mx::ScaleType::e8m0
               ? mx::scale_bias - description.element.max_exponent() + random.between(-2, 1)
               : random.between(0x60, 0x7e);
  };
  packed.scale.fill([&](int64_t i) {
    return static_cast<double>(i % columns < mx::block_count(format, k) ? random_scale() : 255);
  });
  if (packed.tensor_scale) {
    packed.tensor_scale->fill(
        [&](int64_t) { return static_cast<double>(random.between(300, 1000)) * 1e-6; });
  }
  return packed;
}

/// Makes one scale NaN, once in `cases` calls.
inline void now_and_then_a_nan_scale(Packed& packed, Random& random, int64_t cases) {
  const int64_t scales = element_count(packed.scale);
  if (scales == 0 || !random.one_in(cases)) return;
  packed.scale.set(random.between(0, scales - 1), nan_scale_of(packed.view.format));
}

}  // namespace tilewright::test
