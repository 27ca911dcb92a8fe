// Sorts a graph's edges on the CPU: one counting sort by target, and one by source.
#include <array>

#include "ops/scatter/cpu/counting_sort.h"
#include "ops/scatter/cpu/index_groups.h"
#include "ops/scatter/graph/aggregate.h"

namespace tilewright::scatter {

using namespace on_cpu;

void sort_edges(cpu::Call& call, const TensorView& source, const TensorView& target,
                const MutableGraph& graph) {
  const int64_t edges = source.shape[0];
  const int64_t num_sources = graph.source_offsets.shape[0] - 1;
  const int64_t num_targets = graph.target_offsets.shape[0] - 1;
  const TensorView sources = checked_entries(call, graph_name, "source", source, num_sources);
  const TensorView targets = checked_entries(call, graph_name, "target", target, num_targets);

  const int64_t workers = call.hardware(4 * byte_count(target)).workers;
  const auto parts_for = [&](int64_t nodes) { return counting_parts(edges, nodes, workers); };
  auto* cursors = call.scratch().take<int64_t>(
      std::max(num_sources * parts_for(num_sources), num_targets * parts_for(num_targets)));

  const auto sort = [&]<class Word, class Node, class Neighbour>(
                        const Node* nodes, const Neighbour* neighbours,
                        const MutableTensorView& offsets, std::array<Word, 2>* links) {
    const int64_t count = offsets.shape[0] - 1;
    CountingSort(nodes, edges, count, parts_for(count), cursors)
        .run(static_cast<int64_t*>(offsets.data), links, [neighbours](int64_t edge) {
          return std::array{static_cast<Word>(read<Neighbour>(neighbours + edge)),
                            static_cast<Word>(edge)};
        });
  };
  with_index_type(graph.edges.dtype, [&]<class Word>() {
    with_index_type(sources.dtype, [&]<class Source>() {
      with_index_type(targets.dtype, [&]<class Target>() {
        const auto* from = static_cast<const Source*>(sources.data);
        const auto* to = static_cast<const Target*>(targets.data);
        auto* links = static_cast<std::array<Word, 2>*>(graph.edges.data);
        sort(to, from, graph.target_offsets, links);
        sort(from, to, graph.source_offsets, links + edges);
      });
    });
  });
}

}  // namespace tilewright::scatter
