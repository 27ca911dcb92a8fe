// Deals out a token's columns for the backward passes, which sum along them.
#include "ops/mhc/cuda/column_plan.h"

#include <algorithm>

#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

ColumnSplits split_columns(int64_t tokens, int64_t packs) {
  constexpr int64_t plenty_of_blocks = 512;
  constexpr int64_t max_rounds = 64;  // more would lose precision, since a thread sums in float32
  const int64_t threads =
      std::clamp<int64_t>(round_up(packs, cuda::warp_size), cuda::warp_size, backward_threads);
  const int64_t rounds = ceil_div(packs, threads);
  return {static_cast<int>(threads),
          std::clamp(ceil_div(plenty_of_blocks, std::max<int64_t>(tokens, 1)),
                     ceil_div(rounds, max_rounds), rounds)};
}

}  // namespace tilewright::mhc::on_cuda
