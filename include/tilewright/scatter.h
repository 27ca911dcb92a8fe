#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out[r, :] = src[r, :] * (1 / count[r]); a row whose count is zero is copied.
///
/// `src` and `out` share a shape and a dtype (float32, float16 or bfloat16). `count` is float32 or
/// an integer, and its shape is a prefix of theirs. `out` may be `src`.
void scatter_mean_div(const TensorView& src, const TensorView& count, const MutableTensorView& out,
                      const Context& context = {});

// The functions below group the slices of a tensor along `dim` into segments. Their tensors share
// one dtype: float64, float32, float16, bfloat16 or, where it makes sense, an integer other than
// uint64. Those with a slice for each segment have the shape of the others, except along `dim`.

/// Which segment each slice belongs to.
struct ScatterIndex {
  /// int32 or int64. With one axis it lines up with `dim`; otherwise it gains trailing axes. Either
  /// way it is broadcast.
  TensorView tensor;

  /// Its last axis holds each segment's first slice, and then the last one's end.
  bool is_indptr = false;

  /// What `scatter_plan` wrote for this very index, on this device. A call with another number of
  /// segments ignores it.
  std::optional<TensorView> plan = std::nullopt;
};

/// Sorts a one-axis index, for any number of later calls. `plan` is int64, with
/// `index.shape[0] + segments + 1` elements.
void scatter_plan(const TensorView& index, std::int64_t segments, const MutableTensorView& plan,
                  const Context& context = {});

/// An empty segment gives 0, or 1 for `mul`. The last two are for floats.
enum class Reduction : std::uint8_t { sum, mean, mul, min, max, std, logsumexp };

struct ScatterOptions {
  /// What `out` holds joins the reduction, but not the count. Otherwise it is overwritten.
  bool include_out = false;

  /// False allows a GPU to use atomics for sums and means. The CPU always repeats its bits.
  bool deterministic = true;

  /// For `std`: divide by one less than the count.
  bool unbiased = true;

  /// For `logsumexp`: added to the sum, whose largest term is 1.
  double eps = 0;

  /// For `min` and `max`: int64, like `out`. Gets the lowest position that wins, or the length of
  /// `src` along `dim` if none does.
  std::optional<MutableTensorView> arg = std::nullopt;
};

void scatter_reduce(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                    Reduction reduction, int dim = -1, const ScatterOptions& options = {},
                    const Context& context = {});

/// `scatter_reduce` with `Reduction::mean`.
void scatter_mean(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                  int dim = -1, const ScatterOptions& options = {}, const Context& context = {});

/// Gives each slice of `out` its segment's slice of `src`, or zeros if it has none.
void gather_segments(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     int dim = -1, const Context& context = {});

/// What the backward pass needs of the forward one.
struct ScatterSaved {
  std::optional<TensorView> src = std::nullopt;    ///< For `mul`, `std` and `logsumexp`.
  std::optional<TensorView> start = std::nullopt;  ///< For the same: what `out` held, if it joined.
  std::optional<TensorView> arg = std::nullopt;    ///< For `min` and `max`.
  bool unbiased = true;
};

/// The gradient of `src`, from that of `out`.
void scatter_reduce_backward(const TensorView& grad, const ScatterIndex& index,
                             const MutableTensorView& grad_src, Reduction reduction, int dim = -1,
                             const ScatterSaved& saved = {}, const Context& context = {});

struct ScatterSoftmax {
  std::int64_t segments;  ///< Bounds the indices.
  bool log = false;
  double eps = 0;  ///< As in `ScatterOptions`.
};

/// A softmax, or its logarithm, within each segment. `out` is like `src`.
void scatter_softmax(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     const ScatterSoftmax& kind, int dim = -1, const Context& context = {});

/// `result` is what `scatter_softmax` wrote.
void scatter_softmax_backward(const TensorView& grad, const TensorView& result,
                              const ScatterIndex& index, const MutableTensorView& grad_src,
                              const ScatterSoftmax& kind, int dim = -1,
                              const Context& context = {});

}  // namespace tilewright
