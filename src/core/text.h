// Builds the text of messages with streams, because GCC 12 has no <format>.
#pragma once

#include <cstdint>
#include <ostream>
#include <sstream>
#include <string>
#include <string_view>

#include "tilewright/tensor.h"

namespace tilewright {

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << name_of(dtype);
}

inline std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.kind == DeviceKind::cpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// A count with its noun, as in "1 row" or "24 rows".
inline std::string counted(std::int64_t count, std::string_view noun) {
  return text(count, ' ', noun, count == 1 ? "" : "s");
}

}  // namespace tilewright
