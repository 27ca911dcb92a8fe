// The GPU kernels before and after the two sorts of a graph's edges.
#include "ops/scatter/cuda/checked_index.cuh"
#include "ops/scatter/graph/cuda/graph_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

__global__ void make_edge_keys(const __grid_constant__ EdgeKeysArgs args) {
  const EdgeEnds& sources = args.sources;
  const EdgeEnds& targets = args.targets;
  if (thread_number() >= sources.sizes.length) return;
  const auto edge = static_cast<uint32_t>(thread_number());
  const int source = key_of(sources.index, sources.sizes, edge, 0);
  const int target = key_of(targets.index, targets.sizes, edge, 0);
  const bool is_valid = source >= 0 && target >= 0;
  sources.keys[edge] = static_cast<uint32_t>(is_valid ? source : sources.sizes.segments);
  targets.keys[edge] = static_cast<uint32_t>(is_valid ? target : targets.sizes.segments);
  args.numbers[edge] = static_cast<int>(edge);
}

__global__ void link_edges(const __grid_constant__ LinkArgs args) {
  const int64_t own = thread_number();
  const Sizes& sizes = args.nodes.sizes;
  if (own == 0) report_bad_entry(args.nodes.index);
  if (own < sizes.length) {
    const int edge = args.sorted_numbers[own];
    args.links[2 * own] = static_cast<int>(args.neighbours[edge]);
    args.links[(2 * own) + 1] = edge;
  }
  if (own > sizes.segments) return;
  int64_t begin = 0;
  for (int64_t end = sizes.length; begin < end;) {
    const int64_t middle = (begin + end) / 2;
    if (args.sorted_keys[middle] < own) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  args.offsets[own] = begin;
}

}  // namespace

Kernel<EdgeKeysArgs> edge_keys_kernel() { return entry<make_edge_keys>(); }
Kernel<LinkArgs> link_kernel() { return entry<link_edges>(); }

}  // namespace tilewright::scatter::on_cuda
