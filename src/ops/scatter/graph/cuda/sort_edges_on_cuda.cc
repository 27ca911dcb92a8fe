// Sorts a graph's edges on a GPU: one radix sort by source, and one by target.
#include "cuda/sort.h"
#include "ops/scatter/cuda/device_groups.h"
#include "ops/scatter/graph/aggregate.h"
#include "ops/scatter/graph/cuda/graph_cuda_kernels.h"

namespace tilewright::scatter {

using namespace on_cuda;

void sort_edges(cuda::Call& call, const TensorView& source, const TensorView& target,
                const MutableGraph& graph) {
  cuda::throw_deferred_error();
  const int64_t edges = source.shape[0];
  const auto ends_of = [&](const char* name, const TensorView& given, const TensorView& offsets) {
    const int64_t nodes = offsets.shape[0] - 1;
    const TensorView entries = call.input(given, 0);
    EdgeEnds ends{checked_index(call, name, entries, {1}, entries, nodes),
                  {.lists = 1, .copies = 1, .length = edges, .segments = nodes},
                  call.scratch().take<std::uint32_t>(edges)};
    ends.index.first_bad = call.scratch().take<unsigned long long>(1);
    call.zero(ends.index.first_bad, sizeof *ends.index.first_bad);
    return ends;
  };
  const EdgeEnds sources = ends_of("source", source, graph.source_offsets);
  const EdgeEnds targets = ends_of("target", target, graph.target_offsets);
  auto* edge_numbers = call.scratch().take<std::int32_t>(edges);
  const cuda::Pairs sorted{call.scratch().take<std::uint32_t>(edges),
                           call.scratch().take<std::int32_t>(edges)};
  call.launch(cuda::per_thread("keys", edges), edge_keys_kernel(),
              {sources, targets, edge_numbers});

  const auto link = [&](const EdgeEnds& nodes, const EdgeEnds& neighbours,
                        const MutableTensorView& offsets, int64_t direction) {
    cuda::sort_pairs(call, call.scratch(), {nodes.keys, edge_numbers}, sorted,
                     static_cast<int>(edges), nodes.sizes.key_bits());
    call.launch(
        cuda::per_thread("links", std::max(edges, offsets.shape[0])), link_kernel(),
        {nodes, neighbours.keys, sorted.keys, sorted.values, static_cast<int64_t*>(offsets.data),
         static_cast<std::int32_t*>(graph.edges.data) + (direction * 2 * edges)});
  };
  // The sources go first, so that a bad one is reported before a bad target, as on the CPU.
  link(sources, targets, graph.source_offsets, 1);
  link(targets, sources, graph.target_offsets, 0);
}

}  // namespace tilewright::scatter
