// The CPU kernels for the passes over a graph. A *strip* is a few vectors of columns that share a
// weight. Its totals stay in registers while a node's edges go by, and each edge prefetches the
// same strip for a later edge, so memory stays busy across the ends of nodes.
#include "ops/scatter/graph/cpu/graph_kernels.h"

#include "ops/scatter/graph/cpu/graph_operands.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;
using namespace simd::graph;
using Kind = GraphPass::Kind;

/// A sum adds a *run* of this many terms in float32, and adds the runs' sums in float64.
constexpr int64_t run_length = 32;

constexpr int wide_strip = 4;  ///< In vectors. The other strips are one vector, or part of one.
constexpr int64_t max_cols = MeanPlan::max_tile_elements;

/// With a weight for each column, a vector takes its weights from memory as it takes its values.
TILEWRIGHT_INLINE bool weighs_columns(const GraphPass& pass) {
  return pass.head_width == 1 && pass.heads > 1;
}

// ---- A row for each node

template <class T, Kind kind>
class NodeReducer {
 public:
  /// It can then reduce any edges within `positions`.
  NodeReducer(const GraphPass& pass, Range cols, Range positions)
      : pass_(pass), cols_(cols), links_(pass, positions) {
    if (const int64_t* offsets = pass.neighbour_offsets) {
      for (int64_t i = 0; i < positions.size(); ++i) {
        const int64_t* own = offsets + links_.neighbours[i];
        scales_[i] = 1 / static_cast<Real<T>>(own[1] - own[0]);
      }
    } else {
      const Real<T> sign = kind == Kind::extreme && pass.smallest ? -1 : 1;
      for (int64_t i = 0; i < positions.size(); ++i) scales_[i] = sign;
    }
  }

  void reduce_whole(int64_t node) const {
    const Range positions{pass_.by.offsets[node], pass_.by.offsets[node + 1]};
    if (positions.size() <= longest_run && reduce(node, positions, longest_run, nullptr)) return;
    // A column that was finite gets the same bits again, so its neighbours cannot affect it.
    double totals[max_cols + lanes];
    total(node, positions, totals);
    store(pass_, cols_, node, totals);
  }

  [[gnu::noinline]] void total(int64_t node, Range positions, double* totals) const {
    if (reduce(node, positions, longest_run, totals)) return;
    double exact[max_cols + lanes];  // A run may have overflowed float32.
    reduce(node, positions, 1, exact);
    for (int64_t i = 0; i < cols_.size(); ++i) {
      if (!__builtin_isfinite(totals[i])) totals[i] = exact[i];
    }
  }

  [[gnu::noinline]] static void store(const GraphPass& pass, Range cols, int64_t node,
                                      const double* totals) {
    const auto divisor = static_cast<double>(divisor_of(pass, node));
    for (int64_t col = cols.begin; col < cols.end; col += step) {
      Wide wide;
      __builtin_memcpy(&wide, totals + (col - cols.begin), sizeof wide);
      const V values = __builtin_convertvector(pass.divides ? wide / divisor : wide, V);
      finish(pass, node, col, min(step, cols.end - col), values);
    }
  }

 private:
  using V = Values<T>;
  static constexpr int64_t step = lanes_for<T>;
  using Wide = Vector<double, step>;  ///< It may be two registers, which no function can pass.

  /// Only sums in float32 are cut into runs, because the other totals gain nothing from float64.
  static constexpr bool has_runs =
      (kind == Kind::sum || kind == Kind::winners) && !std::is_same_v<T, double>;
  static constexpr int64_t longest_run = has_runs ? run_length : max_kernel_edges;

  struct Strip {
    int64_t col;
    int64_t count;  ///< The columns in each of its vectors.
    int64_t head;
  };

  TILEWRIGHT_INLINE static int64_t divisor_of(const GraphPass& pass, int64_t node) {
    return max<int64_t>(pass.by.offsets[node + 1] - pass.by.offsets[node], 1);
  }

  /// Stores one vector of a node's totals, which a mean has divided already.
  TILEWRIGHT_INLINE static void finish(const GraphPass& pass, int64_t node, int64_t col,
                                       int64_t count, V totals) {
    if constexpr (kind == Kind::shares) {
      const V result = load_values<T>(address_in<T>(pass.own, node, col), count);
      const V grad = load_values<T>(address_in<T>(pass.grad, node, col), count);
      store_values<Real<T>>(address_in<Real<T>>(pass.out, node, col),
                            grad / (result == 0 ? totals + 1 : totals), count);
    } else {
      if constexpr (kind == Kind::extreme) {
        if (pass.smallest) totals = -totals;
        if (pass.by.offsets[node] == pass.by.offsets[node + 1]) totals = V{};
      }
      store_values<T>(address_in<T>(pass.out, node, col), totals, count);
    }
  }

  /// Reduces the edges at `positions` into `totals`. If that is null, the edges must be one run and
  /// all that the node has, and its row is stored. Returns false if a run's sum is not finite.
  [[gnu::noinline]] bool reduce(int64_t node, Range positions, int64_t run, double* totals) const {
    const Range entries{positions.begin - links_.first, positions.end - links_.first};
    V spoilt{};  // A finite sum times zero leaves this zero.
    int64_t head = first_head_;
    for (int64_t col = cols_.begin; col < cols_.end; ++head) {
      const int64_t end = by_column_ ? cols_.end : min(cols_.end, (head + 1) * pass_.head_width);
      for (; !by_column_ && col + (wide_strip * step) <= end; col += wide_strip * step) {
        reduce_strip<wide_strip>(node, {col, step, head}, entries, run, totals, spoilt);
      }
      for (; col < end; col = min(col + step, end)) {
        reduce_strip<1>(node, {col, min(step, end - col), by_column_ ? col : head}, entries, run,
                        totals, spoilt);
      }
    }
    if constexpr (has_runs) return sum_lanes(spoilt) == 0;
    return true;
  }

  template <int vectors>
  TILEWRIGHT_INLINE void reduce_strip(int64_t node, Strip strip, Range entries, int64_t run,
                                      double* totals, V& spoilt) const {
    int64_t begin = entries.begin;
    do {
      V sums[vectors];
      reduce_run(node, strip, {begin, min(begin + run, entries.end)}, sums);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < vectors; ++i) {
        const int64_t col = strip.col + (i * step);
        if constexpr (has_runs) spoilt = fma(sums[i], V{}, spoilt);
        if (totals != nullptr) {
          // Lanes past the strip's end land on columns that a later strip overwrites.
          double* own = totals + (col - cols_.begin);
          Wide wide = __builtin_convertvector(sums[i], Wide);
          if (begin > entries.begin) {
            Wide earlier;
            __builtin_memcpy(&earlier, own, sizeof earlier);
            wide += earlier;
          }
          __builtin_memcpy(own, &wide, sizeof wide);
        } else {
          if (pass_.divides) sums[i] /= static_cast<Real<T>>(divisor_of(pass_, node));
          finish(pass_, node, col, strip.count, sums[i]);
        }
      }
      begin += run;
    } while (begin < entries.end);
  }

  template <int vectors>
  TILEWRIGHT_INLINE void reduce_run(int64_t node, Strip strip, Range entries,
                                    V (&totals)[vectors]) const {
    const auto load = [&]<class Element>(const GraphRows& rows, int64_t row, int i, Element) {
      return load_values<Element>(address_in<Element>(rows, row, strip.col + (i * step)),
                                  strip.count);
    };
    [[maybe_unused]] V own[vectors];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < vectors; ++i) {
      totals[i] = kind == Kind::extreme ? V{} - static_cast<Real<T>>(__builtin_inf()) : V{};
      if constexpr (kind == Kind::shares || kind == Kind::winners) {
        own[i] = load(pass_.own, node, i, T{});
      }
    }

    const bool is_weighted = pass_.weight.first != nullptr;
    const int64_t cols = vectors * strip.count;
    for (int64_t at = entries.begin; at < entries.end; ++at) {
      const int64_t neighbour = links_.neighbours[at];
      const int64_t later = links_.neighbours[at + edges_ahead];
      prefetch_span(address_in<T>(pass_.gathered, later, strip.col), cols * bytes_of<T>);
      if constexpr (kind == Kind::winners) {
        prefetch_span(address_in<Real<T>>(pass_.shares, later, strip.col),
                      cols * bytes_of<Real<T>>);
      }
      V factor = scales_[at] - V{};
      if (is_weighted) {
        prefetch(address_in<T>(pass_.weight, links_.edges[at + edges_ahead], strip.head));
        const std::byte* weight = address_in<T>(pass_.weight, links_.edges[at], strip.head);
        factor *= vectors == 1 && by_column_ ? load_values<T>(weight, strip.count)
                                             : load_value<T>(weight) - V{};
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < vectors; ++i) {
        const V gathered = load(pass_.gathered, neighbour, i, T{});
        if constexpr (kind == Kind::sum) {
          totals[i] = multiply_add(gathered, factor, totals[i]);
        } else if constexpr (kind == Kind::extreme) {
          const V message = gathered * factor;
          // `max` keeps a NaN in its second operand, but not one in its first.
          // NOLINTNEXTLINE(misc-redundant-expression)
          totals[i] = message == message ? max(message, totals[i]) : message;
        } else if constexpr (kind == Kind::shares) {
          totals[i] += wins<T>(gathered, is_weighted, factor, own[i]);
        } else {
          const V share = load(pass_.shares, neighbour, i, Real<T>{});
          totals[i] = multiply_add(wins<T>(own[i], is_weighted, factor, gathered) * share, factor,
                                   totals[i]);
        }
      }
    }
  }

  const GraphPass pass_;
  const Range cols_;
  const int64_t first_head_ = cols_.begin / pass_.head_width;
  const bool by_column_ = weighs_columns(pass_);
  const Links links_;
  Real<T> scales_[max_kernel_edges];  ///< What multiplies each edge's weight.
};

template <class T, Kind kind>
constexpr NodeKernels node_kernels{
    .reduce_whole =
        [](const GraphPass& pass, Range cols, Range nodes) {
          const int64_t* offsets = pass.by.offsets;
          const NodeReducer<T, kind> reducer(pass, cols,
                                             {offsets[nodes.begin], offsets[nodes.end]});
          for (int64_t node = nodes.begin; node < nodes.end; ++node) reducer.reduce_whole(node);
        },
    .total =
        [](const GraphPass& pass, Range cols, int64_t node, Range positions, double* totals) {
          NodeReducer<T, kind>(pass, cols, positions).total(node, positions, totals);
        },
    .store = NodeReducer<T, kind>::store,
};

NodeKernels for_nodes(const GraphPass& pass) {
  return with_element_type(pass.dtype, [&]<class T>() {
    switch (pass.kind) {
      case Kind::extreme: return node_kernels<T, Kind::extreme>;
      case Kind::shares: return node_kernels<T, Kind::shares>;
      case Kind::winners: return node_kernels<T, Kind::winners>;
      default: return node_kernels<T, Kind::sum>;
    }
  });
}

// ---- A row for each edge

template <class T>
TILEWRIGHT_INLINE Real<T> sum_of(Values<T> values) {
  if constexpr (std::is_same_v<T, double>) {
    double sum = 0;
    for (int lane = 0; lane < lanes_for<T>; ++lane) sum += values[lane];
    return sum;
  } else {
    return sum_lanes(values);
  }
}

template <class T>
[[gnu::flatten]] void write_dots(const GraphPass& given, int64_t node, Range positions) {
  using V = Values<T>;
  constexpr int64_t step = lanes_for<T>;
  const GraphPass pass = given;
  const Links links(pass, positions);
  const bool by_column = weighs_columns(pass);
  for (int64_t at = 0; at < positions.size(); ++at) {
    while (pass.by.offsets[node + 1] <= positions.begin + at) ++node;
    const int64_t edge = links.edges[at];
    prefetch_row(pass.gathered.first, links.neighbours[at + edges_ahead] * pass.gathered.stride,
                 pass.width * bytes_of<T>);
    prefetch(pass.out.first, links.edges[at + edges_ahead] * pass.out.stride);

    // The terms of some columns, whose first has the weight numbered `head`.
    const auto terms = [&](int64_t head, int64_t col, int64_t count) {
      const V x = load_values<T>(address_in<T>(pass.gathered, links.neighbours[at], col), count);
      if (pass.kind == Kind::dots) {
        return x * load_values<T>(address_in<T>(pass.grad, node, col), count);
      }
      const std::byte* weight = address_in<T>(pass.weight, edge, head);
      return wins<T>(x, true,
                     by_column ? load_values<T>(weight, count) : load_value<T>(weight) - V{},
                     load_values<T>(address_in<T>(pass.own, node, col), count)) *
             load_values<Real<T>>(address_in<Real<T>>(pass.shares, node, col), count) * x;
    };
    const auto edges = static_cast<Real<T>>(pass.by.offsets[node + 1] - pass.by.offsets[node]);
    const Real<T> scale = pass.divides ? 1 / edges : 1;
    for (int64_t head = 0; by_column && head < pass.heads; head += step) {
      const int64_t count = min(step, pass.heads - head);
      store_values<T>(address_in<T>(pass.out, edge, head), terms(head, head, count) * scale, count);
    }
    for (int64_t head = 0; !by_column && head < pass.heads; ++head) {
      const int64_t end = (head + 1) * pass.head_width;
      double dot = 0;
      for (int64_t col = head * pass.head_width; col < end;) {
        V sums{};
        for (const int64_t run_end = min(end, col + (run_length * step)); col < run_end;
             col += step) {
          sums += terms(head, col, min(step, end - col));
        }
        dot += sum_of<T>(sums);
      }
      store_values<T>(address_in<T>(pass.out, edge, head), static_cast<Real<T>>(dot * scale) - V{},
                      1);
    }
  }
}

constexpr GraphKernels graph_kernels{
    .for_nodes = for_nodes,
    .write_edges =
        [](const GraphPass& pass, int64_t node, Range positions) {
          with_element_type(pass.dtype, [&]<class T>() { write_dots<T>(pass, node, positions); });
        },
};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::graph_kernels);
