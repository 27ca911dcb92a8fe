// The name and size of each dtype.
#include "core/dtypes.h"

#include <array>
#include <vector>

namespace tilewright {
namespace {

struct Description {
  std::string_view name;
  int size;
};

// The entries are in the order of DType's enumerators.
constexpr auto descriptions = std::to_array<Description>({
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
});
static_assert(descriptions.size() == static_cast<std::size_t>(DType::float4_e2m1fn_x2) + 1);

}  // namespace

std::int64_t size_of(DType dtype) { return descriptions.at(static_cast<std::size_t>(dtype)).size; }

std::string_view name_of(DType dtype) {
  return descriptions.at(static_cast<std::size_t>(dtype)).name;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < descriptions.size(); ++i) {
    if (descriptions[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string DTypeSet::text() const {
  std::vector<std::string_view> names;
  for (std::size_t i = 0; i < descriptions.size(); ++i) {
    if (contains(static_cast<DType>(i))) names.push_back(descriptions[i].name);
  }
  std::string list;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (i > 0) list += i + 1 == names.size() ? " or " : ", ";
    list += names[i];
  }
  return list;
}

}  // namespace tilewright
