// Launches the passes over a graph on a GPU. Those that reduce take the launches of a scatter's
// fold, in which a segment is a node and its rows are its edges.
#include "cuda/call.h"
#include "ops/scatter/cuda/scatter_cuda_plan.h"
#include "ops/scatter/graph/cuda/graph_cuda_kernels.h"

namespace tilewright::scatter {

using namespace on_cuda;

namespace {

/// The pack ignores alignment, so that the order of a sum depends on the shape and dtype alone.
int pack_for(const GraphPass& pass) {
  return pass.dtype != DType::float64 && pass.head_width % graph_pack == 0 ? graph_pack : 1;
}

/// The shares are left out, because they lie in scratch memory.
bool is_aligned_for(const GraphPass& pass, int pack) {
  const int64_t bytes = pack * size_of(pass.dtype);
  const auto fits = [&](const GraphRows& rows) {
    return is_aligned(rows.first, bytes) && rows.stride % bytes == 0;
  };
  return fits(pass.gathered) && fits(pass.own) && fits(pass.grad) &&
         (pass.writes_edges() || fits(pass.out));
}

void write_nodes(const cuda::Call& call, const GraphPass& pass, double* partials) {
  if (pass.width == 0 || pass.by.nodes == 0) return;
  CudaMeanPlan plan = make_cuda_fold_plan(call.op(), {1, pass.by.edges, pass.width, pass.by.nodes},
                                          1, pack_for(pass));
  if (cuda::pack_size(pass.dtype, pass.head_width) == wide_graph_pack &&
      is_aligned_for(pass, wide_graph_pack)) {
    plan = widened(plan, wide_graph_pack);
  }
  const auto launch = [&](const cuda::Launch& size, NodePassArgs::Level level) {
    call.launch(size, node_pass_kernel(pass.dtype, plan.pack),
                {.pass = pass,
                 .aligned = is_aligned_for(pass, plan.pack),
                 .sizes = plan.sizes,
                 .layout = plan.layout,
                 .head_width = pass.head_width,
                 .partials = partials,
                 .team = level == NodePassArgs::Level::nodes ? plan.team : plan.node_team,
                 .level = level});
  };
  launch(plan.leaves, NodePassArgs::Level::leaves);
  launch(plan.branches, NodePassArgs::Level::branches);
  launch(plan.segments, NodePassArgs::Level::nodes);
}

void write_edges(const cuda::Call& call, const GraphPass& pass) {
  if (pass.heads == 0) return;
  const int pack = pack_for(pass);
  const int lanes = cuda::power_of_two_for(pass.head_width / pack);
  call.launch(cuda::per_thread("dots", pass.by.edges * pass.heads * lanes, mean_threads),
              edge_pass_kernel(pass.dtype, pack),
              {pass, is_aligned_for(pass, pack), pass.heads, lanes});
}

}  // namespace

void run(cuda::Call& call, std::span<const GraphPass> passes) {
  cuda::throw_deferred_error();
  if (passes.empty()) return;
  // All the passes have the same edges and width, so they can take turns with this memory.
  const Sizes sizes{.lists = 1, .copies = 1, .length = passes[0].by.edges, .segments = 0};
  auto* partials = call.scratch().take<double>(sizes.leaves() + sizes.branches(), passes[0].width);
  for (const GraphPass& pass : passes) {
    pass.writes_edges() ? write_edges(call, pass) : write_nodes(call, pass, partials);
  }
}

}  // namespace tilewright::scatter
