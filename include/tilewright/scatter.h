#pragma once

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out[r, :] = src[r, :] * (1 / count[r]); a row whose count is zero is copied.
///
/// `src` and `out` share a shape and a dtype (float32, float16 or bfloat16). `count` is float32 or
/// an integer, and its shape is a prefix of theirs. `out` may be `src`.
void scatter_mean_div(const TensorView& src, const TensorView& count, const MutableTensorView& out,
                      const Context& context = {});

struct ScatterOptions {
  /// What `out` holds joins the sum, but not the count. Otherwise it is overwritten.
  bool include_out = false;

  /// False allows a GPU to use atomics. The CPU always repeats its bits.
  bool deterministic = true;
};

/// Averages the slices of `src` along `dim` that share an index; an empty segment gives 0.
///
/// `index` is int32 or int64. With one axis it lines up with `dim`; otherwise it gains trailing
/// axes. Either way it is broadcast to `src`. `out` has the dtype (float32, float16 or bfloat16)
/// and shape of `src`, except along `dim`, where its size bounds the indices.
void scatter_mean(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                  int dim = -1, const ScatterOptions& options = {}, const Context& context = {});

}  // namespace tilewright
