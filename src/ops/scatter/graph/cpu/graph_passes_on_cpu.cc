// Runs the passes over a graph on the CPU. Those that reduce are walks over segments, in which a
// segment is a node and its rows are its edges.
#include <list>

#include "ops/scatter/cpu/segment_walk.h"
#include "ops/scatter/graph/cpu/graph_kernels.h"
#include "ops/scatter/graph/large_sums.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter {

using namespace on_cpu;

namespace {

/// The `Reducer` with which SegmentWalk computes a row for each node.
struct NeighbourReducer {
  using Total = double;

  const GraphPass& pass;
  NodeKernels kernels;

  void reduce_whole(const MeanPlan::Unit& unit, Range nodes) const {
    kernels.reduce_whole(pass, unit.cols, nodes);
    redo_overflows(unit.cols, nodes);
  }

  void total(const MeanPlan::Unit& unit, const SortedIndex& /*sorted*/, int64_t node,
             Range positions, double* totals) const {
    kernels.total(pass, unit.cols, node, positions, totals);
  }

  void merge(double& total, double other) const {
    if (pass.kind != GraphPass::Kind::extreme) {
      total += other;
    } else if (beats(/*largest=*/true, other, total)) {
      total = other;
    }
  }

  void store(const MeanPlan::Unit& unit, int64_t node, int64_t /*count*/,
             const double* totals) const {
    kernels.store(pass, unit.cols, node, totals);
    redo_overflows(unit.cols, {node, node + 1});
  }

  void redo_overflows(Range cols, Range nodes) const {
    if (!sums_doubles(pass)) return;
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      for (int64_t col = cols.begin; col < cols.end; ++col) {
        if (std::isfinite(double_at(pass.out, node, col))) continue;
        const double sum = large_sum(pass, node, col);
        std::memcpy(pass.out.first + (node * pass.out.stride) + (col * 8), &sum, sizeof sum);
      }
    }
  }
};

Hardware hardware_for(const cpu::Call& call, const GraphPass& pass) {
  // Even a narrow row costs a cache line. The cap keeps the product from overflowing.
  const int64_t row_bytes = std::clamp<int64_t>(pass.width * size_of(pass.dtype), 64, 1 << 20);
  return call.hardware((pass.by.edges + pass.by.nodes) * row_bytes);
}

/// A pass that writes a row for each node, with its plan and its scratch memory.
class NodeWalk {
 public:
  NodeWalk(cpu::Call& call, const GraphPass& pass)
      : plan_(make_segment_plan({1, pass.by.edges, pass.width, pass.by.nodes}, pass.dtype,
                                hardware_for(call, pass))),
        reducer_{pass, call.kernels<NodePassKernels>().for_pass(pass)},
        walk_(call, plan_, {pass.by.offsets, nullptr, pass.by.edges, pass.by.nodes, 1}, reducer_) {}

  void run() const { walk_.run(); }

 private:
  MeanPlan plan_;
  NeighbourReducer reducer_;
  SegmentWalk<NeighbourReducer> walk_;
};

void write_edges(const cpu::Call& call, const GraphPass& pass) {
  const Adjacency& by = pass.by;
  const Split split(ceil_div(by.edges, max_kernel_edges), hardware_for(call, pass).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t unit) {
    const Range positions = nth_part(unit, max_kernel_edges, by.edges);
    const int64_t* next = std::upper_bound(by.offsets, by.offsets + by.nodes, positions.begin);
    call.kernels<EdgePassKernels>().write(pass, next - by.offsets - 1, positions);
  });
}

}  // namespace

void run(cpu::Call& call, std::span<const GraphPass> passes) {
  std::list<NodeWalk> walks;  // All take their scratch memory before any writes.
  for (const GraphPass& pass : passes) {
    if (!pass.writes_edges()) walks.emplace_back(call, pass);
  }
  for (const NodeWalk& walk : walks) walk.run();
  for (const GraphPass& pass : passes) {
    if (pass.writes_edges()) write_edges(call, pass);
  }
}

}  // namespace tilewright::scatter
