// The interface of the GPU kernels that sort a graph and make the passes over it.
#pragma once

#include "ops/scatter/cuda/mean_cuda_kernels.h"
#include "ops/scatter/graph/graph_pass.h"

namespace tilewright::scatter::on_cuda {

// ---- Sorting

/// The sources or the targets of the edges.
struct EdgeEnds {
  CheckedIndex index;
  Sizes sizes;

  /// Each edge's node. An edge with either end out of range gets the number of nodes, and so sorts
  /// after the edges of every node.
  std::uint32_t* keys;
};

struct EdgeKeysArgs {
  EdgeEnds sources;
  EdgeEnds targets;
  std::int32_t* numbers;  ///< Gets 0, 1, 2 and so on, which the sorts carry along.
};

cuda::Kernel<EdgeKeysArgs> edge_keys_kernel();

/// This kernel writes one direction's `Adjacency`, and reports any bad entry of `nodes`.
struct LinkArgs {
  EdgeEnds nodes;
  const std::uint32_t* neighbours;
  const std::uint32_t* sorted_keys;
  const std::int32_t* sorted_numbers;
  int64_t* offsets;
  std::int32_t* links;
};

cuda::Kernel<LinkArgs> link_kernel();

// ---- Passes

/// The columns that a lane takes at once, if each head has a multiple of them and they are computed
/// in float32. Otherwise it takes one.
inline constexpr int graph_pack = 4;

/// What a lane takes instead in a pass over nodes, if those are 16 aligned bytes of every tensor.
inline constexpr int wide_graph_pack = 8;

/// The same kernel is launched for each level of the tree of thread_team.cuh in turn.
struct NodePassArgs {
  enum class Level : std::uint8_t { leaves, branches, nodes };

  GraphPass pass;
  bool aligned;  ///< Whether one access can move a pack of any operand.
  Sizes sizes;
  RowLayout layout;
  cuda::Divisor head_width;
  double* partials;  ///< [leaves + branches, width]
  int team;          ///< Lanes for each tile of a task at this level.
  Level level;
};

cuda::Kernel<NodePassArgs> node_pass_kernel(DType dtype, int pack);

/// A group of `lanes` lanes takes one head of one edge.
struct EdgePassArgs {
  GraphPass pass;
  bool aligned;
  cuda::Divisor heads;
  int lanes;
};

cuda::Kernel<EdgePassArgs> edge_pass_kernel(DType dtype, int pack);

}  // namespace tilewright::scatter::on_cuda
