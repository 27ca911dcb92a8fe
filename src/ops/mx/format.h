// The MX formats, and the checks that every MX argument passes.
#pragma once

#include <string_view>

#include "core/checks.h"
#include "tilewright/mx.h"

namespace tilewright::mx {

inline constexpr int64_t block_size = 32;
inline constexpr int scale_bias = 127;
inline constexpr int nan_scale = 255;

constexpr FloatFormat element_format(MXFormat format) {
  switch (format) {
    case MXFormat::e4m3: return formats::e4m3;
    case MXFormat::e5m2: return formats::e5m2;
    default: return formats::e2m1;
  }
}

/// Bytes that hold `k` elements.
constexpr int64_t data_bytes(MXFormat format, int64_t k) {
  return format == MXFormat::e2m1 ? ceil_div(k, 2) : k;
}

constexpr int64_t block_count(int64_t k) { return ceil_div(k, block_size); }

/// Calls `body.template operator()<format>()`.
template <class Body>
decltype(auto) with_format(MXFormat format, Body body) {
  switch (format) {
    case MXFormat::e4m3: return body.template operator()<MXFormat::e4m3>();
    case MXFormat::e5m2: return body.template operator()<MXFormat::e5m2>();
    default: return body.template operator()<MXFormat::e2m1>();
  }
}

std::string_view name_of(MXFormat format);

/// What an MX argument's parts are called in messages.
struct PartNames {
  const char* data;
  const char* scale;
  const char* k;
};

/// Returns the shape that the tensor stands for, [..., K].
Dims check_tensor(Checks& check, const PartNames& names, const MXTensor& tensor);

/// The same, for one that has passed the check.
Dims logical_shape(const MXTensor& tensor);

}  // namespace tilewright::mx
