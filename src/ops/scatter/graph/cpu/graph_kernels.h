// The interface of the CPU kernels for the passes over a graph.
#pragma once

#include "ops/scatter/graph/graph_pass.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter::on_cpu {

/// The most edges that one call of a kernel may take.
inline constexpr int64_t max_kernel_edges = MeanPlan::segment_part_steps;

/// The kernels of a pass that writes a row for each node. They take the columns of one unit of a
/// MeanPlan, and are the three steps of a `SegmentWalk`.
struct NodeKernels {
  /// Computes and stores the rows of `nodes`.
  void (*reduce_whole)(const GraphPass& pass, Range cols, Range nodes);

  /// Overwrites `totals` with the reduction over some of one node's edges. The totals of a minimum
  /// are negated, so that the larger always wins a merge.
  void (*total)(const GraphPass& pass, Range cols, int64_t node, Range positions, double* totals);

  void (*store)(const GraphPass& pass, Range cols, int64_t node, const double* totals);
};

struct NodePassKernels {
  NodeKernels (*for_pass)(const GraphPass& pass);
};

struct EdgePassKernels {
  /// Writes the rows of the edges at `positions`. The first of them belongs to `node`.
  void (*write)(const GraphPass& pass, int64_t node, Range positions);
};

}  // namespace tilewright::scatter::on_cpu
