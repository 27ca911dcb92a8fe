// The GPU kernels of the passes that graph_pass.h describes. A node with many edges is reduced
// along the tree of thread_team.cuh, whose leaves and branches are called *partials* here.
#include "ops/scatter/cuda/thread_team.cuh"
#include "ops/scatter/graph/cuda/graph_operands.cuh"
#include "ops/scatter/graph/large_sums.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;
using Kind = GraphPass::Kind;
using Level = NodePassArgs::Level;

/// A lane's totals over its share of one task. Those of a minimum are negated, so that the larger
/// always wins.
template <class Real, int pack>
class NodeTotals {
 public:
  __device__ NodeTotals(const NodePassArgs& args, const Team& team, int node)
      : args_(args), pass_(args.pass), team_(team), node_(node) {
#pragma unroll
    for (double& total : totals_) total = pass_.kind == Kind::extreme ? -HUGE_VAL : 0;
  }

  __device__ void add_edges(uint32_t begin, uint32_t end) {
    Real own[1][pack] = {};
    if (pass_.kind == Kind::shares || pass_.kind == Kind::winners) {
      columns(pass_.own).load({node_}, own);
    }
    const LaneColumns<Real, 1> weights{pass_.weight, pass_.dtype, true,
                                       divide(team_.col, args_.head_width).quotient};
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += rows_in_flight * team_.slots) {
      int neighbours[rows_in_flight];
      int edges[rows_in_flight];
      Real factors[rows_in_flight][1];
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        const Link link = link_at(pass_.by, min(at + (k * team_.slots), end - 1));
        neighbours[k] = link.neighbour;
        edges[k] = link.edge;
        factors[k][0] = 1;
      }
      if (pass_.weight.first != nullptr) weights.load(edges, factors);
      Real terms[rows_in_flight][pack];
      find_terms(neighbours, factors, own[0], terms);
      add_terms(terms, (end - at + team_.slots - 1) >> (__ffs(team_.slots) - 1));
    }
  }

  __device__ void add_partials(Level level, uint32_t begin, uint32_t end) {
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += team_.slots) {
#pragma unroll
      for (int e = 0; e < pack; ++e) merge(totals_[e], partial(level, at)[e]);
    }
  }

  /// Merges the totals of the team's slots. The whole warp must call this.
  __device__ void reduce(int team_size) {
    for (int bit = args_.layout.lanes; bit < team_size; bit *= 2) {
#pragma unroll
      for (double& total : totals_) merge(total, __shfl_xor_sync(all_lanes, total, bit));
    }
  }

  __device__ void store_partial() const {
#pragma unroll
    for (int e = 0; e < pack; ++e) partial(args_.level, team_.task)[e] = totals_[e];
  }

  __device__ void store_row() const {
    const int count = edge_count(pass_.by.offsets, node_);
    Real values[pack];
#pragma unroll
    for (int e = 0; e < pack; ++e) {
      double total = count > 0 ? totals_[e] : 0;
      if (count > 0 && pass_.divides) total /= count;
      if (count > 0 && pass_.kind == Kind::extreme && pass_.smallest) total = -total;
      if constexpr (std::is_same_v<Real, double>) {
        if (sums_doubles(pass_) && !isfinite(total)) total = large_sum(pass_, node_, team_.col + e);
      }
      values[e] = static_cast<Real>(total);
    }
    if (pass_.kind != Kind::shares) return columns(pass_.out).store(node_, values);
    Real result[1][pack];
    Real grad[1][pack];
    columns(pass_.own).load({node_}, result);
    columns(pass_.grad).load({node_}, grad);
#pragma unroll
    for (int e = 0; e < pack; ++e) values[e] = grad[0][e] / (values[e] + (result[0][e] == 0));
    shares().store(node_, values);
  }

 private:
  __device__ LaneColumns<Real, pack> columns(const GraphRows& rows) const {
    return {rows, pass_.dtype, args_.aligned, team_.col};
  }

  __device__ LaneColumns<Real, pack> shares() const {
    return {pass_.shares, dtype_of_shares<Real>, true, team_.col};
  }

  __device__ void find_terms(const int (&neighbours)[rows_in_flight],
                             const Real (&weights)[rows_in_flight][1], const Real (&own)[pack],
                             Real (&terms)[rows_in_flight][pack]) const {
    const auto replace_each = [&](auto term) {
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
#pragma unroll
        for (int e = 0; e < pack; ++e) terms[k][e] = term(terms[k][e], weights[k][0], k, e);
      }
    };
    columns(pass_.gathered).load(neighbours, terms);
    if (pass_.kind == Kind::shares) {
      replace_each([&](Real x, Real w, int, int e) { return wins(pass_.dtype, x * w, own[e]); });
    } else if (pass_.kind == Kind::winners) {
      Real share[rows_in_flight][pack];
      shares().load(neighbours, share);
      replace_each([&](Real result, Real w, int k, int e) {
        return wins(pass_.dtype, own[e] * w, result) * share[k][e] * w;
      });
    } else {
      Real scales[rows_in_flight];
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        scales[k] = pass_.smallest ? -1 : 1;
        if (pass_.neighbour_offsets == nullptr) continue;
        scales[k] /= static_cast<Real>(edge_count(pass_.neighbour_offsets, neighbours[k]));
      }
      replace_each([&](Real x, Real w, int k, int) { return x * (w * scales[k]); });
    }
  }

  /// Adds the first `count` rows of terms in `Real`, and that sum in float64. If it is not finite,
  /// the terms are added in float64 one by one.
  __device__ void add_terms(const Real (&terms)[rows_in_flight][pack], uint32_t count) {
#pragma unroll
    for (int e = 0; e < pack; ++e) {
      Real total = terms[0][e];
#pragma unroll
      for (uint32_t k = 1; k < rows_in_flight; ++k) {
        if (k < count) merge(total, terms[k][e]);
      }
      if (isfinite(total)) {
        merge(totals_[e], double{total});
        continue;
      }
#pragma unroll
      for (uint32_t k = 0; k < rows_in_flight; ++k) {
        if (k < count) merge(totals_[e], double{terms[k][e]});
      }
    }
  }

  template <class T>
  __device__ void merge(T& total, T other) const {
    if (pass_.kind != Kind::extreme) {
      total += other;
    } else if (beats(/*largest=*/true, other, total)) {
      total = other;
    }
  }

  __device__ double* partial(Level level, uint32_t number) const {
    const int64_t row = (level == Level::leaves ? 0 : args_.sizes.leaves()) + number;
    return args_.partials + (row * pass_.width) + team_.col;
  }

  const NodePassArgs& args_;
  const GraphPass& pass_;
  const Team& team_;
  int node_;
  double totals_[pack];
};

/// The node that has all the positions of a partial, or -1 if they belong to several.
__device__ int owner_of(const Adjacency& by, Level level, uint32_t number) {
  const int64_t length = level == Level::leaves ? tree_fan : tree_fan * tree_fan;
  const int node = node_at(by, number * length);
  return node < by.nodes && by.offsets[node + 1] >= (number + 1) * length ? node : -1;
}

template <class Real, int pack>
__global__ void __launch_bounds__(mean_threads, 2)
    reduce_nodes(const __grid_constant__ NodePassArgs args) {
  const Adjacency& by = args.pass.by;
  const Level level = args.level;
  const Team team(args.layout, pack,
                  level == Level::nodes    ? by.nodes
                  : level == Level::leaves ? args.sizes.leaves()
                                           : args.sizes.branches(),
                  args.team);
  int node = -1;
  if (team.copy == 0) {
    node = level == Level::nodes ? static_cast<int>(team.task) : owner_of(by, level, team.task);
  }
  const bool works = node >= 0 && team.col < args.layout.width;

  // The ranges are listed before any is added, so that the code for edges is compiled only once.
  uint2 edges[2] = {};
  uint2 leaves[2] = {};
  uint2 branches = {};
  if (works && level == Level::nodes) {
    const auto into = [](uint2(&ranges)[2]) {
      return [&ranges](uint32_t first, uint32_t end) {
        ranges[0] = ranges[1];
        ranges[1] = {first, end};
      };
    };
    cover(static_cast<uint32_t>(by.offsets[node]), static_cast<uint32_t>(by.offsets[node + 1]),
          into(edges), into(leaves),
          [&](uint32_t first, uint32_t end) { branches = {first, end}; });
  } else if (works && level == Level::leaves) {
    edges[0] = {team.task * tree_fan, (team.task + 1) * tree_fan};
  } else if (works) {
    leaves[0] = {team.task * tree_fan, (team.task + 1) * tree_fan};
  }

  NodeTotals<Real, pack> totals(args, team, node);
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const uint2 own = i == 0 ? edges[0] : edges[1];
    if (own.x < own.y) totals.add_edges(own.x, own.y);
  }
  for (const uint2& own : leaves) totals.add_partials(Level::leaves, own.x, own.y);
  totals.add_partials(Level::branches, branches.x, branches.y);
  totals.reduce(args.team);
  if (!works || team.slot != 0) return;
  level == Level::nodes ? totals.store_row() : totals.store_partial();
}

/// One lane's part of the dot product of an edge's head.
template <class Real, int pack>
__device__ double partial_dot(const EdgePassArgs& args, int node, Link link, int64_t head) {
  const GraphPass& pass = args.pass;
  const bool only_wins = pass.kind == Kind::winning_dots;
  Real weight[1][1] = {};
  if (only_wins)
    LaneColumns<Real, 1>{pass.weight, pass.dtype, true, head}.load({link.edge}, weight);
  double dot = 0;
#pragma unroll 1
  for (int64_t col = (head * pass.head_width) + ((threadIdx.x & (args.lanes - 1)) * pack);
       col < (head + 1) * pass.head_width; col += args.lanes * pack) {
    using Columns = LaneColumns<Real, pack>;
    Real x[1][pack];
    Real factors[1][pack];
    Real result[1][pack] = {};
    Columns{pass.gathered, pass.dtype, args.aligned, col}.load({link.neighbour}, x);
    if (only_wins) {
      Columns{pass.shares, dtype_of_shares<Real>, true, col}.load({node}, factors);
      Columns{pass.own, pass.dtype, args.aligned, col}.load({node}, result);
    } else {
      Columns{pass.grad, pass.dtype, args.aligned, col}.load({node}, factors);
    }
    Real sum = 0;
#pragma unroll
    for (int e = 0; e < pack; ++e) {
      if (only_wins) factors[0][e] *= wins(pass.dtype, x[0][e] * weight[0][0], result[0][e]);
      sum += factors[0][e] * x[0][e];
    }
    dot += sum;
  }
  return pass.divides ? dot / edge_count(pass.by.offsets, node) : dot;
}

template <class Real, int pack>
__global__ void __launch_bounds__(mean_threads, 4)
    write_dots(const __grid_constant__ EdgePassArgs args) {
  const Adjacency& by = args.pass.by;
  const auto [position, head] = divide(thread_number() >> (__ffs(args.lanes) - 1), args.heads);
  Link link{};
  double dot = 0;
  if (position < by.edges) {
    link = link_at(by, position);
    const int node = node_at(by, position);
    if (node < by.nodes) dot = partial_dot<Real, pack>(args, node, link, head);
  }
  for (int bit = 1; bit < args.lanes; bit *= 2) dot += __shfl_xor_sync(all_lanes, dot, bit);
  if (position >= by.edges || (threadIdx.x & (args.lanes - 1)) != 0) return;
  const LaneColumns<Real, 1> out{args.pass.out, args.pass.dtype, true, head};
  out.store(link.edge, {static_cast<Real>(dot)});
}

}  // namespace

Kernel<NodePassArgs> node_pass_kernel(DType dtype, int pack) {
  if (dtype == DType::float64) return entry<reduce_nodes<double, 1>>();
  if (pack == wide_graph_pack) return entry<reduce_nodes<float, wide_graph_pack>>();
  return pack == 1 ? entry<reduce_nodes<float, 1>>() : entry<reduce_nodes<float, graph_pack>>();
}

Kernel<EdgePassArgs> edge_pass_kernel(DType dtype, int pack) {
  if (dtype == DType::float64) return entry<write_dots<double, 1>>();
  return pack == 1 ? entry<write_dots<float, 1>>() : entry<write_dots<float, graph_pack>>();
}

}  // namespace tilewright::scatter::on_cuda
