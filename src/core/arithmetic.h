// Integer helpers, and access to values of any alignment.
#pragma once

#include <cstdint>
#include <cstring>

namespace tilewright {

using std::int64_t;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
constexpr int64_t round_down(int64_t value, int64_t unit) { return value / unit * unit; }

inline bool is_aligned(const void* address, int64_t bytes) {
  return reinterpret_cast<std::intptr_t>(address) % bytes == 0;
}

/// sizeof(T) as a signed number, since every size in the library is signed.
template <class T>
inline constexpr int64_t bytes_of = sizeof(T);

/// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
};

/// Part number `index` when [0, total) is cut into parts of `length`. The last part may be shorter.
constexpr Range nth_part(int64_t index, int64_t length, int64_t total) {
  const int64_t begin = index * length;
  return {begin, total - begin < length ? total : begin + length};
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(void* address, const T& value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace tilewright
