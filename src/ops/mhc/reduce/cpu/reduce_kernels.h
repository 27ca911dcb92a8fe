// The interface of the CPU kernels of mhc_reduce and its backward pass, which mhc_pre also uses.
#pragma once

#include "core/dtypes.h"
#include "core/rows.h"

namespace tilewright::mhc::on_cpu {

/// Some columns of one token's streams.
struct Streams {
  DType dtype;
  const void* first;
  int64_t count;
  int64_t stride;  ///< Elements from one stream to the next.
  int64_t width;
};

/// Streams [..., n, D] that have no gaps along D.
class StreamsByToken {
 public:
  explicit StreamsByToken(const TensorView& x) : x_(x), axes_(x.rank() - 2), rows_(x, axes_) {}

  Streams at(int64_t token, Range cols) const {
    return {x_.dtype, advanced(rows_.at<void>(token), cols.begin * size_of(x_.dtype)),
            x_.shape[axes_], x_.strides[axes_], cols.size()};
  }

  Streams at(int64_t token) const { return at(token, {0, x_.shape[axes_ + 1]}); }

 private:
  TensorView x_;
  int axes_;
  Rows rows_;
};

struct ReduceKernels {
  /// out = the sum over j, ascending, of weights[j] * stream j.
  void (*combine)(const Streams& streams, const float* weights, void* out, bool streaming);

  /// out[j] = dot(stream j, other).
  void (*dots)(const Streams& streams, const void* other, double* out);
};

}  // namespace tilewright::mhc::on_cpu
