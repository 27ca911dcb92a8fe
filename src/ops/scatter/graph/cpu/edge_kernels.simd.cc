// The CPU kernel that writes a dot product for each edge and head: the gradient of its weight.
#include "ops/scatter/graph/cpu/graph_operands.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;
using namespace simd::graph;

/// Lane i gets the sum of the lanes of `values[i]`.
template <std::size_t count>
TILEWRIGHT_INLINE F32 sum_each(const std::array<F32, count>& values) {
  return sum_lanes_of_each(values);
}

template <std::size_t count>
TILEWRIGHT_INLINE F64 sum_each(const std::array<F64, count>& values) {
  F64 sums{};
  for (std::size_t i = 0; i < count; ++i) {
    for (int lane = 0; lane < lanes_for<double>; ++lane) sums[i] += values[i][lane];
  }
  return sums;
}

/// The rows that one edge reads and writes.
template <class T, bool only_wins>
struct EdgeRows {
  using V = Values<T>;
  static constexpr int64_t step = lanes_for<T>;
  using Factor = std::conditional_t<only_wins, Real<T>, T>;

  const std::byte* factors;  ///< The target's gradient or its shares.
  const std::byte* result;
  Real<T> scale;
  const std::byte* x;
  const std::byte* weight;
  std::byte* out;

  TILEWRIGHT_INLINE V terms(int64_t col, int64_t count, V weights) const {
    const V values = load_values<T>(x + (col * bytes_of<T>), count);
    V factor = load_values<Factor>(factors + (col * bytes_of<Factor>), count);
    if constexpr (only_wins) {
      factor *= wins<T>(values, true, weights, load_values<T>(result + (col * bytes_of<T>), count));
    }
    return factor * values;
  }

  /// For heads of one column, which need no sums.
  TILEWRIGHT_INLINE void write_columns(int64_t width) const {
    for (int64_t col = 0; col < width; col += step) {
      const int64_t count = min(step, width - col);
      const V weights = only_wins ? load_values<T>(weight + (col * bytes_of<T>), count) : V{};
      store_values<T>(out + (col * bytes_of<T>), terms(col, count, weights) * scale, count);
    }
  }

  /// Several heads at once share the cost of summing across lanes.
  template <std::size_t heads>
  TILEWRIGHT_INLINE void write_heads(int64_t first, int64_t head_width) const {
    V dots{};
    for (int64_t col = 0; col < head_width;) {
      std::array<V, heads> sums{};
      for (const int64_t end = min(head_width, col + (run_length * step)); col < end; col += step) {
        TILEWRIGHT_UNROLL
        for (std::size_t i = 0; i < heads; ++i) {
          const int64_t head = first + static_cast<int64_t>(i);
          const V weights = only_wins ? load_value<T>(weight + (head * bytes_of<T>)) - V{} : V{};
          sums[i] += terms((head * head_width) + col, min(step, end - col), weights);
        }
      }
      dots += sum_each(sums);
    }
    const U8 stored = to_stored<T>(dots * scale);
    __builtin_memcpy(out + (first * bytes_of<T>), &stored, heads * sizeof(T));
  }
};

template <class T, bool only_wins>
void write_dots(const GraphPass& given, int64_t node, Range positions) {
  constexpr int64_t together = std::min<int64_t>(lanes_for<T>, 4);
  const GraphPass pass = given;  // No store can change a copy, so its fields stay in registers.
  const Links links(given, positions);

  // After the first KiB of a row, the hardware's prefetcher takes over.
  const int64_t last_count = (weighs_columns(pass) ? pass.width : pass.head_width) % lanes_for<T>;
  const int64_t span = min<int64_t>(
      ((pass.width - last_count) * bytes_of<T>)+(last_count > 0 ? reach_of<T>(last_count) : 0),
      1024);
  for (int64_t at = 0; at < positions.size(); ++node) {
    const Range own{pass.by.offsets[node], pass.by.offsets[node + 1]};
    const std::byte* factors = address_in<T>(only_wins ? pass.shares : pass.grad, node, 0);
    const std::byte* result = address_in<T>(pass.own, node, 0);
    const Real<T> scale = 1 / static_cast<Real<T>>(pass.divides ? max<int64_t>(own.size(), 1) : 1);
    for (const int64_t end = min(own.end, positions.end) - positions.begin; at < end; ++at) {
      prefetch_span(address_in<T>(pass.gathered, links.neighbours[at + edges_ahead], 0), span);
      prefetch(pass.out.first, links.edges[at + edges_ahead] * pass.out.stride);
      const EdgeRows<T, only_wins> rows{factors,
                                        result,
                                        scale,
                                        address_in<T>(pass.gathered, links.neighbours[at], 0),
                                        address_in<T>(pass.weight, links.edges[at], 0),
                                        address_in<T>(pass.out, links.edges[at], 0)};
      if (weighs_columns(pass)) {
        rows.write_columns(pass.width);
        continue;
      }
      int64_t head = 0;
      for (; head + together <= pass.heads; head += together) {
        rows.template write_heads<together>(head, pass.head_width);
      }
      for (; head < pass.heads; ++head) rows.template write_heads<1>(head, pass.head_width);
    }
  }
}

constexpr EdgePassKernels edge_pass_kernels{
    .write = [](const GraphPass& pass, int64_t node, Range positions) {
      with_element_type(pass.dtype, [&]<class T>() {
        pass.kind == GraphPass::Kind::dots ? write_dots<T, false>(pass, node, positions)
                                           : write_dots<T, true>(pass, node, positions);
      });
    }};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::edge_pass_kernels);
