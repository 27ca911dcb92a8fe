// The question that each tier's heuristics answer with a tile and a split of K.
#pragma once

#include "ops/mx/format/mx_format.h"

namespace tilewright::mx::on_cuda {

/// What one launch of a matrix kernel multiplies. A dense product is one group. The host never sees
/// the sizes of a grouped product's groups, so it describes them as if they were equal.
struct Workload {
  MXFormat format;  ///< Of the weights.
  int64_t n;
  int64_t k;
  int64_t tokens;       ///< In each group.
  int64_t most_tokens;  ///< In the largest group that is likely.
  int64_t groups = 1;   ///< How many groups have tokens.
  int matrices = 1;     ///< How many matrices of `n` rows multiply each group's tokens.

  // A grouped launch has room for any sizes, up to this many groups with this many tokens in all.
  int64_t room_for_groups = 0;
  int64_t room_for_tokens = 0;

  constexpr int64_t tiles(int tile_rows, int tile_tokens) const {
    return groups * matrices * ceil_div(n, tile_rows) * ceil_div(tokens, tile_tokens);
  }
};

}  // namespace tilewright::mx::on_cuda
