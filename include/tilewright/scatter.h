// Operators that group the slices of a tensor by an index, and reduce or normalise each group.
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

// The functions below group the slices of a tensor along `dim` into *segments*. Their tensors share
// one dtype: float64, float32, float16, bfloat16 or, where it makes sense, an integer other than
// uint64. A tensor with one slice for each segment has the shape of the ungrouped tensors, except
// along `dim`.

/// Which segment each slice belongs to.
struct ScatterIndex {
  /// int32 or int64. An index with one axis lines up with `dim`; any other index gains trailing
  /// axes until it has the data's rank. Either way it is broadcast against the data.
  TensorView tensor;

  /// If true, the last axis of `tensor` holds the first slice of each segment, followed by the end
  /// of the last segment, like the row pointers of a CSR matrix.
  bool is_indptr = false;

  /// What `scatter_plan` wrote for this very index, on this device. A call with a different number
  /// of segments ignores the plan.
  std::optional<TensorView> plan = std::nullopt;
};

/// Sorts a one-axis index once, so that later calls need not. `plan` is int64, with `index.shape[0]
/// + segments + 1` elements.
void scatter_plan(const TensorView& index, std::int64_t segments, const MutableTensorView& plan,
                  const Context& context = {});

/// An empty segment gives 0, or 1 for `mul`. `std` and `logsumexp` take only floating-point data.
enum class Reduction : std::uint8_t { sum, mean, mul, min, max, std, logsumexp };

struct ScatterOptions {
  /// If true, the values already in `out` join the reduction, but do not add to a segment's count.
  /// Otherwise they are overwritten.
  bool include_out = false;

  /// False allows a GPU to use atomics for sums and means. The CPU is always deterministic.
  bool deterministic = true;

  /// For `std`: divide by one less than the count.
  bool unbiased = true;

  /// For `logsumexp`: added to the sum, whose largest term is 1.
  double eps = 0;

  /// For `min` and `max`: int64, with the shape of `out`. It gets the lowest position that holds
  /// the result, or the length of `src` along `dim` if no position does.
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

/// The arguments and results of the forward pass that the backward pass needs.
struct ScatterSaved {
  std::optional<TensorView> src = std::nullopt;  ///< For `mul`, `std` and `logsumexp`.
  /// For the same reductions, with `include_out`: what `out` held before the forward pass.
  std::optional<TensorView> start = std::nullopt;
  std::optional<TensorView> arg = std::nullopt;  ///< For `min` and `max`.
  bool unbiased = true;
};

/// The backward pass of scatter_reduce, where `grad` is the gradient of its result.
void scatter_reduce_backward(const TensorView& grad, const ScatterIndex& index,
                             const MutableTensorView& grad_src, Reduction reduction, int dim = -1,
                             const ScatterSaved& saved = {}, const Context& context = {});

struct ScatterSoftmax {
  std::int64_t segments;  ///< Every index must be less than this.
  bool log = false;
  double eps = 0;  ///< As in `ScatterOptions`.
};

/// A softmax, or its logarithm, within each segment. `out` has the shape and dtype of `src`.
void scatter_softmax(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     const ScatterSoftmax& kind, int dim = -1, const Context& context = {});

/// The backward pass of scatter_softmax, where `result` is what scatter_softmax wrote.
void scatter_softmax_backward(const TensorView& grad, const TensorView& result,
                              const ScatterIndex& index, const MutableTensorView& grad_src,
                              const ScatterSoftmax& kind, int dim = -1,
                              const Context& context = {});

}  // namespace tilewright
