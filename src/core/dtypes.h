// Sets of dtypes, and the step from a dtype to a C++ type.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/formats.h"
#include "tilewright/dtype.h"

namespace tilewright {

std::optional<DType> dtype_named(std::string_view name);

class DTypeSet {
 public:
  constexpr DTypeSet(std::initializer_list<DType> members) {
    for (const DType member : members) bits_ |= bit(member);
  }

  constexpr bool contains(DType dtype) const { return (bits_ & bit(dtype)) != 0; }

  constexpr DTypeSet operator|(DTypeSet other) const {
    other.bits_ |= bits_;
    return other;
  }

  /// Lists the members for a message, as in "float32, float16 or bfloat16".
  std::string text() const;

 private:
  static constexpr std::uint32_t bit(DType dtype) { return 1U << static_cast<unsigned>(dtype); }

  std::uint32_t bits_ = 0;
};

inline constexpr DTypeSet floats{DType::float32, DType::float16, DType::bfloat16};
inline constexpr DTypeSet indices{DType::int32, DType::int64};
inline constexpr DTypeSet integers{DType::int8,  DType::int16,  DType::int32,  DType::int64,
                                   DType::uint8, DType::uint16, DType::uint32, DType::uint64};

// Each function below calls `body.template operator()<T>()` with the C++ type of `dtype`. The
// caller must already have checked that the dtype is in the matching set.

template <class Body>
decltype(auto) with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::float16: return body.template operator()<Half>();
    case DType::bfloat16: return body.template operator()<BFloat16>();
    default: return body.template operator()<float>();
  }
}

template <class Body>
decltype(auto) with_index_type(DType dtype, Body body) {
  if (dtype == DType::int32) return body.template operator()<std::int32_t>();
  return body.template operator()<std::int64_t>();
}

template <class Body>
decltype(auto) with_integer_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::int8: return body.template operator()<std::int8_t>();
    case DType::int16: return body.template operator()<std::int16_t>();
    case DType::uint8: return body.template operator()<std::uint8_t>();
    case DType::uint16: return body.template operator()<std::uint16_t>();
    case DType::uint32: return body.template operator()<std::uint32_t>();
    case DType::uint64: return body.template operator()<std::uint64_t>();
    default: return with_index_type(dtype, body);
  }
}

/// For code that moves elements without reading them: an unsigned type of the dtype's size.
template <class Body>
decltype(auto) with_bits_type(DType dtype, Body body) {
  switch (size_of(dtype)) {
    case 1: return body.template operator()<std::uint8_t>();
    case 2: return body.template operator()<std::uint16_t>();
    case 4: return body.template operator()<std::uint32_t>();
    default: return body.template operator()<std::uint64_t>();
  }
}

}  // namespace tilewright
