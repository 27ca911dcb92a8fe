// The streams, in the form that the GPU's kernels take them.
#pragma once

#include "cuda/rows.h"

namespace tilewright::mhc::on_cuda {

/// The most threads in a block that sums along a token's columns, as the backward passes do.
inline constexpr int backward_threads = 128;

/// A tensor [..., n, D], with a row for each token.
struct Streams {
  Streams() = default;
  Streams(const TensorView& view, int token_axes)
      : tokens(view, token_axes), stride(view.strides[token_axes]) {}

  cuda::Rows tokens;
  int64_t stride = 0;  ///< From one stream to the next, in elements.
};

/// Whether the last axis of each tensor that is present is a whole number of aligned vectors.
inline bool are_vectors(std::initializer_list<TensorView> views) {
  for (const TensorView& view : views) {
    if (view.data == nullptr) continue;
    const int last = view.rank() - 1;
    if (cuda::pack_size(view.dtype, view.shape[last]) == 1) return false;
    if (!cuda::Rows(view, last).is_aligned()) return false;
  }
  return true;
}

}  // namespace tilewright::mhc::on_cuda
