// The element types of tensors.
#pragma once

#include <cstdint>
#include <string_view>

namespace tilewright {

/// Element types, named as in NumPy and PyTorch. Each operator says which ones it takes.
enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e5m2,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< One element is a byte that holds two values.
};

/// Bytes in one element.
std::int64_t size_of(DType dtype);

std::string_view name_of(DType dtype);

}  // namespace tilewright
