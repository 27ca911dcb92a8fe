// Message passing on a graph: each node reduces the rows of its neighbours, in one pass.
#pragma once

#include <optional>

#include "tilewright/context.h"
#include "tilewright/scatter.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Edges from *sources* to *targets*, sorted for both directions. The caller allocates the three
/// tensors, dense and aligned to their elements, and `sort_graph` fills them. The other functions
/// trust what they hold, so do not change it, and do not store it for another version.
template <class Void>
struct BasicGraph {
  BasicTensorView<Void> source_offsets;  ///< int64, [num_sources + 1].
  BasicTensorView<Void> target_offsets;  ///< int64, [num_targets + 1].

  /// [2, num_edges, 2]. It may be int32 if all three counts are below 2^31 - 1, as they must be on
  /// a GPU, and is int64 otherwise.
  BasicTensorView<Void> edges;
};

using Graph = BasicGraph<const void>;
using MutableGraph = BasicGraph<void>;

/// Sorts the edges source[e] -> target[e] into `graph`, and returns a read-only view of it.
/// `source` and `target` are int32 or int64, of shape [num_edges].
Graph sort_graph(const TensorView& source, const TensorView& target, const MutableGraph& graph,
                 const Context& context = {});

struct AggregateOptions {
  Reduction reduction = Reduction::sum;  ///< `sum`, `mean`, `min` or `max`.

  /// In the dtype of x, and the order in which `sort_graph` got the edges. It is [num_edges], or
  /// [num_edges, heads] for an x of [num_sources, heads, ...].
  std::optional<TensorView> weight = std::nullopt;
};

/// out[t] = the reduction, over the edges e from s to t, of weight[e] * x[s]; or 0 if there are
/// none. A mean divides by the number of edges, and NaN wins a `min` or a `max`.
///
/// `x` is [num_sources, ...] and `out` is [num_targets, ...]. They share a dtype: float64, float32,
/// float16 or bfloat16.
void aggregate(const TensorView& x, const Graph& graph, const MutableTensorView& out,
               const AggregateOptions& options = {}, const Context& context = {});

/// The tensors of the forward pass that the backward pass needs.
struct AggregateSaved {
  std::optional<TensorView> x = std::nullopt;  ///< For `min`, `max` and the gradient of `weight`.
  std::optional<TensorView> result = std::nullopt;  ///< For `min` and `max`.
};

/// Each gradient has the shape and dtype of its input, and is computed only if it is given.
struct AggregateGradients {
  std::optional<MutableTensorView> x = std::nullopt;
  std::optional<MutableTensorView> weight = std::nullopt;
};

/// The backward pass of `aggregate`, where `grad` is the gradient of its result.
///
/// The edges that tie for a `min` or a `max` share its gradient evenly. A result of 0 counts as one
/// more tie, as in PyTorch's `scatter_reduce` into zeros.
void aggregate_backward(const TensorView& grad, const Graph& graph,
                        const AggregateGradients& gradients, const AggregateOptions& options = {},
                        const AggregateSaved& saved = {}, const Context& context = {});

}  // namespace tilewright
