// The part of DLPack 1.x's ABI that its C exchange table needs. Distributions still ship 0.6.
#pragma once

#include <cstdint>

namespace tilewright::dlpack {

inline constexpr const char* exchange_capsule = "dlpack_exchange_api";
inline constexpr std::uint32_t major_version = 1;

inline constexpr std::int32_t cpu = 1;
inline constexpr std::int32_t cuda = 2;
inline constexpr std::int32_t pinned_host = 3;

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e5m2 = 12,
  float8_e8m0fnu = 14,
  float4_e2m1fn = 17,
};

struct Type {
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;

  friend bool operator==(const Type&, const Type&) = default;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  Type type;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

/// Its functions return 0, or -1 with a Python error set.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* managed_from_object;
  void* managed_to_object;
  int (*view_of_object)(void* object, Tensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

}  // namespace tilewright::dlpack
