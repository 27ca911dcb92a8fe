// How the CPU's graph kernels read their operands: values as vectors of float32 or float64, and
// edges as a short list that looks the same for every dtype of link. Only `.simd.cc` files include
// this.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/scatter/graph/cpu/graph_kernels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE::graph {

using scatter::GraphPass;
using scatter::GraphRows;

/// The type in which elements of type T are computed.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr int64_t lanes_for = vector_bytes / bytes_of<Real<T>>;

template <class T>
using Values = Vector<Real<T>, lanes_for<T>>;

template <class Body>
TILEWRIGHT_INLINE auto with_element_type(DType dtype, Body body) {
  if (dtype == DType::float64) return body.template operator()<double>();
  return with_float_type(dtype, body);
}

template <class T>
TILEWRIGHT_INLINE F32 widen_first_half(U16 bits) {
  return std::is_same_v<T, Half> ? widen_halves(bits).low : widen_bfloats<Order::natural>(bits).low;
}

/// Loads `count` elements, which must fit in a vector, and fills the other lanes with zeros.
template <class T>
TILEWRIGHT_INLINE Values<T> load_values(const std::byte* from, int64_t count) {
  if constexpr (bytes_of<T> > 2) {
    return as<Values<T>>(load_bytes(from, count * bytes_of<T>));
  } else if (count == lanes) {
    return widen_first_half<T>(
        lanes_of<0, pack_size>(load_vector<Vector<std::uint16_t, lanes>>(from)));
  } else {
    return widen_first_half<T>(as<U16>(load_first(from, 2 * count)));
  }
}

template <class T>
TILEWRIGHT_INLINE Real<T> load_value(const std::byte* from) {
  if constexpr (bytes_of<T> > 2) {
    return load_vector<T>(from);
  } else {
    return widen_first_half<T>(U16{} + load_vector<std::uint16_t>(from))[0];
  }
}

template <class T>
TILEWRIGHT_INLINE void store_values(std::byte* to, Values<T> values, int64_t count) {
  if constexpr (bytes_of<T> > 2) {
    store_bytes(to, as<U8>(values), count * bytes_of<T>);
  } else {
    store_first(to, round_to<Order::natural, T>({values, values}), 2 * count);
  }
}

template <class T>
TILEWRIGHT_INLINE std::byte* address_in(const GraphRows& rows, int64_t row, int64_t col) {
  return rows.first + (row * rows.stride) + (col * bytes_of<T>);
}

/// 1 where the message of `x` wins, and 0 elsewhere. Multiplying by this, unlike selecting, carries
/// a gradient that is not finite to the losers too, as PyTorch does.
template <class T>
TILEWRIGHT_INLINE Values<T> wins(Values<T> x, bool is_weighted, Values<T> weight,
                                 Values<T> result) {
  if (is_weighted) {
    x *= weight;
    if constexpr (bytes_of<T> == 2) {
      x = widen_first_half<T>(as<U16>(round_to<Order::natural, T>({x, x})));
    }
  }
  return x == result ? Values<T>{} + 1 : Values<T>{};
}

template <class V>
TILEWRIGHT_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (std::is_same_v<V, F32>) {
    return fma(a, b, c);
  } else {
    return (a * b) + c;
  }
}

/// How many edges ahead the kernels prefetch.
inline constexpr int64_t edges_ahead = 16;

/// Prefetches every cache line of `bytes` bytes, wherever they start.
TILEWRIGHT_INLINE void prefetch_span(const std::byte* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += cache_line) prefetch(first, at);
  prefetch(first, bytes - 1);
}

/// The links at some positions, and at `edges_ahead` more. Entry 0 is that of position `first`.
struct Links {
  static constexpr int64_t capacity = scatter::on_cpu::max_kernel_edges + edges_ahead;

  int64_t first;
  int64_t neighbours[capacity];
  int64_t edges[capacity];  ///< Filled in only for a pass with weights.

  [[gnu::noinline]] Links(const GraphPass& pass, Range positions) : first(positions.begin) {
    const int64_t wanted = positions.size() + edges_ahead;
    const int64_t count = min(wanted, pass.by.edges - first);
    with_index_type(pass.by.dtype, [&]<class Word>() {
      const Word* links = static_cast<const Word*>(pass.by.links) + (2 * first);
      for (int64_t i = 0; i < count; ++i) neighbours[i] = links[2 * i];
      if (pass.weight.first == nullptr && !pass.writes_edges()) return;
      for (int64_t i = 0; i < count; ++i) edges[i] = links[(2 * i) + 1];
    });
    for (int64_t i = count; i < wanted; ++i) neighbours[i] = edges[i] = 0;
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE::graph
