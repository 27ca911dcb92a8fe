// The public `sort_graph`, and the checks of a graph's tensors.
#include "ops/dispatch.h"
#include "ops/scatter/graph/aggregate.h"

namespace tilewright {
namespace scatter {
namespace {

void check_part(Checks& check, const Argument& part, DTypeSet dtypes) {
  check.tensor(part, dtypes);
  if (element_count(part.view) == 0) return;
  if (is_dense(part.view) && is_aligned(part->data, size_of(part->dtype))) return;
  check.fail(part.name, " must be dense and aligned to its elements, got strides ", part->strides);
}

/// Returns the number of nodes.
int64_t check_offsets(Checks& check, const Argument& offsets) {
  check_part(check, offsets, {DType::int64});
  if (offsets->rank() != 1 || offsets->shape[0] == 0) {
    check.fail(offsets.name, " must have shape [nodes + 1], got ", offsets->shape);
  }
  return offsets->shape[0] - 1;
}

}  // namespace

GraphCounts check_graph(Checks& check, const Graph& graph) {
  const Argument edges{"graph", graph.edges};
  check_part(check, edges, indices);
  check.min_rank(edges, 3, "[2, num_edges, 2]");
  check.shape(edges, {2, edges->shape[1], 2});
  const GraphCounts counts{check_offsets(check, {"graph.source_offsets", graph.source_offsets}),
                           check_offsets(check, {"graph.target_offsets", graph.target_offsets}),
                           edges->shape[1]};
  const bool fits = counts.narrowest_dtype() == DType::int32;
  if (is_gpu(edges->device) && (!fits || edges->dtype != DType::int32)) {
    check.fail("a graph on a GPU must have int32 edges, and fewer than 2^31 - 1 edges and nodes");
  }
  if (!fits && edges->dtype == DType::int32) {
    check.fail<TypeError>("graph.edges must be int64 from 2^31 - 1 edges or nodes on, got int32");
  }
  return counts;
}

GraphCounts check_edges(Checks& check, const TensorView& source, const TensorView& target,
                        int64_t num_sources, int64_t num_targets) {
  check.tensor({"source", source}, indices);
  check.tensor({"target", target}, indices);
  if (source.rank() != 1) check.fail("source must have one axis, got ", source.shape);
  check.shape({"target", target}, source.shape, {"source", source});
  const auto check_count = [&](const char* name, int64_t count) {
    if (count >= 0 && count < max_elements) return;
    check.fail(name, " must be in [0, ", max_elements, "), got ", count);
  };
  check_count("num_sources", num_sources);
  check_count("num_targets", num_targets);
  return {num_sources, num_targets, source.shape[0]};
}

}  // namespace scatter

Graph sort_graph(const TensorView& source, const TensorView& target, const MutableGraph& graph,
                 const Context& context) {
  Checks check(scatter::graph_name);
  const Graph sorted{graph.source_offsets, graph.target_offsets, graph.edges};
  const scatter::GraphCounts counts = scatter::check_graph(check, sorted);
  scatter::check_edges(check, source, target, counts.sources, counts.targets);
  check.results(
      {Expected::like("graph.source_offsets", sorted.source_offsets, sorted.source_offsets),
       Expected::like("graph.target_offsets", sorted.target_offsets, sorted.target_offsets),
       {"graph.edges", sorted.edges, indices, {2, source.shape[0], 2}}},
      {{"source", source}, {"target", target}});
  dispatch(scatter::graph_name, source.device, context,
           [&](auto& call) { scatter::sort_edges(call, source, target, graph); });
  return sorted;
}

}  // namespace tilewright
