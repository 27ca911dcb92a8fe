// The residual streams, [..., n, D], which every job of a hyper-connection reads or writes.
#pragma once

#include "core/checks.h"

namespace tilewright::mhc {

struct Shape {
  int64_t tokens;
  int64_t streams;  ///< n
  int64_t width;    ///< D
};

/// The sizes of streams [..., n, D], whose leading axes all count as tokens.
inline Shape shape_of(const TensorView& x) {
  return {product(slice(x.shape, 0, x.rank() - 2)), x.shape[x.rank() - 2], x.shape[x.rank() - 1]};
}

/// The shape of a tensor that has `tail` for each token of `x`.
inline Dims per_token(const TensorView& x, const Dims& tail) {
  return joined(slice(x.shape, 0, x.rank() - 2), tail);
}

inline void check_streams(Checks& check, const TensorView& x) {
  check.tensor({"x", x}, floats);
  check.min_rank({"x", x}, 2, "[..., n, D]");
}

/// A backward pass adds this many columns of a dot product in float32, and those sums in
/// float64.
inline constexpr int64_t backward_strip = 1024;

}  // namespace tilewright::mhc
