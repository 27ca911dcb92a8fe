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
  const int64_t bytes = count * bytes_of<T>;
  U8 stored;
  if (bytes_of<T> > 2 && bytes == vector_bytes) {
    stored = load_vector<U8>(from);
  } else if (bytes == vector_bytes / 2) {
    using HalfVector = Vector<std::uint32_t, lanes / 2>;
    stored = as<U8>(lanes_of<0, lanes>(load_vector<HalfVector>(from)));
  } else {
    stored = load_first(from, bytes);
  }
  if constexpr (bytes_of<T> > 2) {
    return as<Values<T>>(stored);
  } else {
    return widen_first_half<T>(as<U16>(stored));
  }
}

/// How many bytes must be in the cache for that load. AVX-512's masked load waits even for a line
/// that it leaves out, which made rows of narrow heads three times slower.
template <class T>
TILEWRIGHT_INLINE int64_t reach_of(int64_t count) {
  const int64_t bytes = count * bytes_of<T>;
  return vector_bytes == cache_line && bytes != vector_bytes / 2 ? vector_bytes : bytes;
}

template <class T>
TILEWRIGHT_INLINE Real<T> load_value(const std::byte* from) {
  if constexpr (bytes_of<T> > 2) {
    return load_vector<T>(from);
  } else {
    return widen_first_half<T>(U16{} + load_vector<std::uint16_t>(from))[0];
  }
}

/// The values as elements of type T, at the start of a vector.
template <class T>
TILEWRIGHT_INLINE U8 to_stored(Values<T> values) {
  if constexpr (bytes_of<T> > 2) {
    return as<U8>(values);
  } else {
    return round_to<Order::natural, T>({values, values});
  }
}

template <class T>
TILEWRIGHT_INLINE void store_values(std::byte* to, Values<T> values, int64_t count) {
  store_bytes(to, to_stored<T>(values), count * bytes_of<T>);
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
    if constexpr (bytes_of<T> == 2) x = widen_first_half<T>(as<U16>(to_stored<T>(x)));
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

/// With a weight for each column, a vector takes its weights from memory as it takes its values.
TILEWRIGHT_INLINE bool weighs_columns(const GraphPass& pass) {
  return pass.head_width == 1 && pass.heads > 1;
}

/// A long sum adds each *run* of this many terms apart, so that rounding errors do not pile up.
inline constexpr int64_t run_length = 32;

/// How many edges ahead the kernels prefetch. Half as many were a tenth slower on Zen 4.
inline constexpr int64_t edges_ahead = 48;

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
