// The CPU kernels that reduce each node's edges to a row. A *strip* is a few vectors of columns.
// Its totals stay in registers while a node's edges go by, and each edge prefetches the same strip
// for a later edge, so memory stays busy across the ends of nodes.
#include "ops/scatter/graph/cpu/graph_operands.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;
using namespace simd::graph;
using Kind = GraphPass::Kind;

constexpr int64_t max_cols = MeanPlan::max_tile_elements;
constexpr int strip_vectors = 4;

/// The columns that one vector holds, and the weight of the first of them.
struct Piece {
  int64_t col;
  int64_t count;
  int64_t head;
};

/// Whole vectors that share a weight.
template <int64_t step>
struct PlainStrip {
  static constexpr int vectors = strip_vectors;
  static constexpr int used = vectors;
  static constexpr bool has_one_weight = true;

  int64_t col;
  int64_t head;

  TILEWRIGHT_INLINE Piece piece(int i) const { return {col + (i * step), step, head}; }
};

/// Any consecutive pieces, such as narrow heads or the end of a row.
template <int capacity>
struct MixedStrip {
  static constexpr int vectors = capacity;
  static constexpr bool has_one_weight = false;

  Piece pieces[vectors];
  int used;  ///< The other pieces repeat the first, and their totals are dropped.

  TILEWRIGHT_INLINE Piece piece(int i) const { return pieces[i]; }
};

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
    Piece next = piece_at(cols_.begin, first_head_);
    while (next.count > 0) {
      const Piece first = next;
      if (!by_column_ && first.col + (strip_vectors * step) <= end_of(first.head)) {
        const PlainStrip<step> strip{first.col, first.head};
        reduce_strip(node, strip, entries, run, totals, spoilt);
        next = piece_after(strip.piece(strip_vectors - 1));
        continue;
      }
      next = piece_after(first);
      // Only sums get a third shape of strip, because each shape adds much code.
      if constexpr (kind == Kind::sum) {
        if (next.count > 0) {
          MixedStrip<strip_vectors> strip{{first, first, first, first}, 1};
          for (; strip.used < strip_vectors && next.count > 0; next = piece_after(next)) {
            strip.pieces[strip.used++] = next;
          }
          reduce_strip(node, strip, entries, run, totals, spoilt);
          continue;
        }
      }
      reduce_strip(node, MixedStrip<1>{{first}, 1}, entries, run, totals, spoilt);
    }
    if constexpr (has_runs) return sum_lanes(spoilt) == 0;
    return true;
  }

  /// Where the columns end that one load of a weight can serve.
  TILEWRIGHT_INLINE int64_t end_of(int64_t head) const {
    return by_column_ ? cols_.end : min(cols_.end, (head + 1) * pass_.head_width);
  }

  TILEWRIGHT_INLINE Piece piece_at(int64_t col, int64_t head) const {
    return {col, min(step, end_of(head) - col), head};
  }

  /// After the last piece, this returns one without columns.
  TILEWRIGHT_INLINE Piece piece_after(const Piece& piece) const {
    const int64_t col = piece.col + piece.count;
    return piece_at(col, by_column_ ? col : piece.head + (col == end_of(piece.head) ? 1 : 0));
  }

  template <class Strip>
  TILEWRIGHT_INLINE void reduce_strip(int64_t node, const Strip& strip, Range entries, int64_t run,
                                      double* totals, V& spoilt) const {
    int64_t begin = entries.begin;
    do {
      V sums[Strip::vectors];
      reduce_run(node, strip, {begin, min(begin + run, entries.end)}, sums);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < Strip::vectors; ++i) {
        if (i >= strip.used) break;
        const Piece piece = strip.piece(i);
        if constexpr (has_runs) spoilt = fma(sums[i], V{}, spoilt);
        if (totals == nullptr) {
          if (pass_.divides) sums[i] /= static_cast<Real<T>>(divisor_of(pass_, node));
          finish(pass_, node, piece.col, piece.count, sums[i]);
        } else {
          add_to(totals + (piece.col - cols_.begin), sums[i], piece.count, begin == entries.begin);
        }
      }
      begin += run;
    } while (begin < entries.end);
  }

  TILEWRIGHT_INLINE static void add_to(double* totals, V sums, int64_t count, bool is_first) {
    if (count < step) return add_lanes_to(totals, sums, count, is_first);
    Wide wide = __builtin_convertvector(sums, Wide);
    if (!is_first) {
      Wide earlier;
      __builtin_memcpy(&earlier, totals, sizeof earlier);
      wide += earlier;
    }
    __builtin_memcpy(totals, &wide, sizeof wide);
  }

  [[gnu::noinline]] static void add_lanes_to(double* totals, V sums, int64_t count, bool is_first) {
    for (int64_t i = 0; i < count; ++i) totals[i] = is_first ? sums[i] : totals[i] + sums[i];
  }

  template <class Strip>
  TILEWRIGHT_INLINE void reduce_run(int64_t node, const Strip& strip, Range entries,
                                    V (&totals)[Strip::vectors]) const {
    const auto load = [&]<class Element>(const GraphRows& rows, int64_t row, Piece piece,
                                         Element) __attribute__((always_inline)) {
      return load_values<Element>(address_in<Element>(rows, row, piece.col), piece.count);
    };
    [[maybe_unused]] V own[Strip::vectors];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < Strip::vectors; ++i) {
      totals[i] = kind == Kind::extreme ? V{} - static_cast<Real<T>>(__builtin_inf()) : V{};
      if constexpr (kind == Kind::shares || kind == Kind::winners) {
        own[i] = load(pass_.own, node, strip.piece(i), T{});
      }
    }

    const bool is_weighted = pass_.weight.first != nullptr;
    const Piece first = strip.piece(0);
    const Piece last = strip.piece(strip.used - 1);
    const auto span_of = [&]<class Element>(Element) {
      return ((last.col - first.col) * bytes_of<Element>)+reach_of<Element>(last.count);
    };
    for (int64_t at = entries.begin; at < entries.end; ++at) {
      const int64_t neighbour = links_.neighbours[at];
      const int64_t later = links_.neighbours[at + edges_ahead];
      prefetch_span(address_in<T>(pass_.gathered, later, first.col), span_of(T{}));
      if constexpr (kind == Kind::winners) {
        prefetch_span(address_in<Real<T>>(pass_.shares, later, first.col), span_of(Real<T>{}));
      }
      if (is_weighted) {
        prefetch(address_in<T>(pass_.weight, links_.edges[at + edges_ahead], first.head));
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < Strip::vectors; ++i) {
        const Piece piece = strip.piece(i);
        V factor = scales_[at] - V{};
        if (is_weighted) {
          const std::byte* weight = address_in<T>(pass_.weight, links_.edges[at], piece.head);
          factor *= !Strip::has_one_weight && by_column_ ? load_values<T>(weight, piece.count)
                                                         : load_value<T>(weight) - V{};
        }
        const V gathered = load(pass_.gathered, neighbour, piece, T{});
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
          const V share = load(pass_.shares, neighbour, piece, Real<T>{});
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

NodeKernels for_pass(const GraphPass& pass) {
  return with_element_type(pass.dtype, [&]<class T>() {
    switch (pass.kind) {
      case Kind::extreme: return node_kernels<T, Kind::extreme>;
      case Kind::shares: return node_kernels<T, Kind::shares>;
      case Kind::winners: return node_kernels<T, Kind::winners>;
      default: return node_kernels<T, Kind::sum>;
    }
  });
}

constexpr NodePassKernels node_pass_kernels{for_pass};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::node_pass_kernels);
