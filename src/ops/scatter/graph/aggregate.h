// Sorting a graph and aggregating over it, between the public functions and the back ends.
#pragma once

#include <algorithm>

#include "ops/checked.h"
#include "ops/scatter/scatter.h"
#include "tilewright/graph.h"

namespace tilewright::scatter {

inline constexpr const char* graph_name = "Graph";
inline constexpr const char* aggregate_name = "aggregate";
inline constexpr const char* aggregate_backward_name = "aggregate_backward";

struct GraphCounts {
  int64_t sources;
  int64_t targets;
  int64_t edges;

  /// The narrowest dtype that can number the nodes and the edges.
  DType narrowest_dtype() const {
    return std::max({sources, targets, edges}) < INT32_MAX ? DType::int32 : DType::int64;
  }
};

/// Checks the tensors of a graph, but not their contents.
GraphCounts check_graph(Checks& check, const Graph& graph);

/// Checks what a graph is to be made of.
GraphCounts check_edges(Checks& check, const TensorView& source, const TensorView& target,
                        int64_t num_sources, int64_t num_targets);

// The drivers of `sort_graph`. They write the layout that `Adjacency` describes.

void sort_edges(cpu::Call& call, const TensorView& source, const TensorView& target,
                const MutableGraph& graph);
void sort_edges(cuda::Call& call, const TensorView& source, const TensorView& target,
                const MutableGraph& graph);

struct AggregateInputs {
  TensorView x;
  Graph graph;
  AggregateOptions options;
};

ResultSpec check_inputs(Checks& check, const AggregateInputs& inputs);
void check_results_and_run(const Checked<AggregateInputs>& checked, const MutableTensorView& out,
                           const Context& context);

struct AggregateBackwardInputs {
  TensorView grad;
  Graph graph;
  AggregateOptions options;
  AggregateSaved saved;
};

/// Describes the gradient of x.
ResultSpec check_inputs(Checks& check, const AggregateBackwardInputs& inputs);
void check_results_and_run(const Checked<AggregateBackwardInputs>& checked,
                           const AggregateGradients& gradients, const Context& context);

/// The references take the edges as `sort_graph` does.
struct EdgeList {
  TensorView source;
  TensorView target;
  int64_t num_targets;
};

Array<Sum> aggregate_reference(const TensorView& x, const EdgeList& edges,
                               const AggregateOptions& options);

struct AggregateReferenceGradients {
  Array<Sum> x;
  Array<Sum> weight;
};

AggregateReferenceGradients aggregate_backward_reference(const TensorView& grad,
                                                         const TensorView& x, const EdgeList& edges,
                                                         const AggregateOptions& options);

}  // namespace tilewright::scatter
