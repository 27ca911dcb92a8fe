// The description of each block-scaled format. Checks, references, the kernels of every back end
// and Python all read it, so that a new format needs only its row here and its decoders.
#pragma once

#include <array>
#include <string_view>

#include "core/arithmetic.h"
#include "core/formats.h"
#include "tilewright/mx.h"

namespace tilewright::mx {

/// What the byte that scales a block means.
enum class ScaleType : std::uint8_t {
  e8m0,  ///< The power of two 2^(byte - 127), or NaN for byte 255.
  e4m3,  ///< An FP8 number.
};

/// A value is its element, times its block's scale, times the tensor scale if the format has one.
/// In every format, the first two factors have an exact product in bfloat16, short of its range.
struct Format {
  const char* name;
  FloatFormat element;
  int64_t block;  ///< How many elements along K share a scale.
  ScaleType scale;
  bool has_tensor_scale;
  bool allows_partial_block;  ///< Whether a row may end inside a block.

  /// Frameworks' own dtypes for the bytes, which may stand in for uint8.
  DType data_dtype;
  DType scale_dtype;

  constexpr int bits() const { return element.bits(); }
};

inline constexpr std::array all_formats{MXFormat::e4m3, MXFormat::e5m2, MXFormat::e2m1,
                                        MXFormat::nvfp4};

constexpr Format ocp_format(const char* name, FloatFormat element, DType data_dtype) {
  return {.name = name,
          .element = element,
          .block = 32,
          .scale = ScaleType::e8m0,
          .has_tensor_scale = false,
          .allows_partial_block = true,
          .data_dtype = data_dtype,
          .scale_dtype = DType::float8_e8m0fnu};
}

/// It is a switch and not an array, because device code cannot index the host's constants.
constexpr Format describe(MXFormat format) {
  switch (format) {
    case MXFormat::e4m3: return ocp_format("e4m3", formats::e4m3, DType::float8_e4m3fn);
    case MXFormat::e5m2: return ocp_format("e5m2", formats::e5m2, DType::float8_e5m2);
    case MXFormat::e2m1: return ocp_format("e2m1", formats::e2m1, DType::float4_e2m1fn_x2);
    case MXFormat::nvfp4:
      return {.name = "nvfp4",
              .element = formats::e2m1,
              .block = 16,
              .scale = ScaleType::e4m3,
              .has_tensor_scale = true,
              .allows_partial_block = false,
              .data_dtype = DType::float4_e2m1fn_x2,
              .scale_dtype = DType::float8_e4m3fn};
  }
  __builtin_unreachable();
}

/// Calls `body.template operator()<format>()`.
template <class Body>
decltype(auto) with_format(MXFormat format, Body body) {
  switch (format) {
    case MXFormat::e4m3: return body.template operator()<MXFormat::e4m3>();
    case MXFormat::e5m2: return body.template operator()<MXFormat::e5m2>();
    case MXFormat::e2m1: return body.template operator()<MXFormat::e2m1>();
    case MXFormat::nvfp4: return body.template operator()<MXFormat::nvfp4>();
  }
  __builtin_unreachable();
}

constexpr std::string_view name_of(MXFormat format) { return describe(format).name; }

/// The bytes that hold `k` elements.
constexpr int64_t data_bytes(MXFormat format, int64_t k) {
  return ceil_div(k, 8 / describe(format).bits());
}

/// The scale bytes that `k` elements have.
constexpr int64_t block_count(MXFormat format, int64_t k) {
  return ceil_div(k, describe(format).block);
}

// The meaning of an e8m0 scale byte.
inline constexpr int scale_bias = 127;
inline constexpr int nan_scale = 255;

}  // namespace tilewright::mx
