// The second try at a node's float64 sum, for both back ends. A narrower sum that overflows is
// added again in float64, but this one has no wider type, so its terms are made smaller.
#pragma once

#include <cstring>

#include "ops/scatter/graph/graph_pass.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter {

TILEWRIGHT_ANYWHERE bool sums_doubles(const GraphPass& pass) {
  return pass.kind == GraphPass::Kind::sum && pass.dtype == DType::float64;
}

TILEWRIGHT_ANYWHERE double double_at(const GraphRows& rows, int64_t row, int64_t col) {
  double value = 0;
  std::memcpy(&value, rows.first + (row * rows.stride) + (col * 8), sizeof value);
  return value;
}

/// One element of the result of a pass that `sums_doubles`, without any overflow on the way. It is
/// slow, and meant for an element that came out as Inf or NaN.
TILEWRIGHT_ANYWHERE double large_sum(const GraphPass& pass, int64_t node, int64_t col) {
  constexpr double unit = 0x1p64;  // It exceeds any count of edges.
  const Adjacency& by = pass.by;
  const auto word = [&](int64_t at) -> int64_t {
    if (by.dtype == DType::int32) return static_cast<const std::int32_t*>(by.links)[at];
    return static_cast<const int64_t*>(by.links)[at];
  };
  const auto edges_of = [](const int64_t* offsets, int64_t of) {
    return static_cast<double>(offsets[of + 1] - offsets[of]);
  };
  double total = 0;
  for (int64_t at = by.offsets[node]; at < by.offsets[node + 1] && !std::isnan(total); ++at) {
    const int64_t neighbour = word(2 * at);
    double factor = 1;
    if (pass.weight.first != nullptr) {
      factor = double_at(pass.weight, word((2 * at) + 1), col / pass.head_width);
    }
    if (pass.neighbour_offsets != nullptr) factor /= edges_of(pass.neighbour_offsets, neighbour);
    total += double_at(pass.gathered, neighbour, col) * factor / unit;
  }
  return (pass.divides ? total / edges_of(by.offsets, node) : total) * unit;
}

}  // namespace tilewright::scatter
