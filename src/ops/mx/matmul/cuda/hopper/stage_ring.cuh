// The ring of stages in shared memory: what loaders and multipliers agree on.
#pragma once

#include "cuda/hopper.cuh"
#include "ops/mx/format/cuda/codes.cuh"
#include "ops/mx/matmul/cuda/hopper/hopper_args.h"

namespace tilewright::mx::on_cuda::hopper {

using namespace cuda;

/// A `HopperTile` as constants. Only dense products are folded, so a folded tile and the twin in
/// its kernel leave out the code for groups, gates and narrow widths.
template <int index, bool only_dense = hopper_tiles[index].folded>
struct Tile {
  using Exact = Tile<exact_twin(index), only_dense>;
  using Args = std::conditional_t<hopper_tiles[index].folded, FoldedArgs, HopperArgs>;

  static constexpr HopperTile shape = hopper_tiles[index];
  static constexpr MXFormat format = shape.format;
  static constexpr bool folded = shape.folded;
  static constexpr int width_step = only_dense ? shape.tokens : shape.width_step();
  static constexpr int tokens = shape.tokens;
  static constexpr int row_groups = shape.row_groups;
  static constexpr int k_groups = shape.k_groups;
  static constexpr int chunks = shape.chunks;
  static constexpr int rows = shape.rows();
  static constexpr int multipliers = shape.multipliers();
  static constexpr int threads = shape.threads();
  static constexpr int panels = shape.panels();
  static constexpr int panel_pitch = tokens * panel_bytes;
  static constexpr int box_width = shape.box_width();
  static constexpr int boxes = chunks * chunk_size / 2 / box_width;
  static constexpr int weights_at = shape.weights_at();
  static constexpr int scales_at = shape.scales_at();
  static constexpr int run_scales = Run<format>::blocks;
  static constexpr int scale_words = shape.scale_words();
  static constexpr int stage_bytes = shape.stage_bytes();
  static constexpr int stages = shape.stages();

  static __device__ bool is_grouped(const HopperArgs& args) {
    return !only_dense && args.bands != nullptr;
  }

  static __device__ bool is_gated(const HopperArgs& args) { return !only_dense && args.is_gated; }

  static_assert(Run<format>::bits == 4);
  static_assert(rows <= 256 && tokens <= max_tile_tokens, "the copy engine's largest box");
  static_assert(chunks % k_groups == 0 && (chunks == 1 || chunks % 2 == 0));
  static_assert(stages >= 2 && 16 * stages <= HopperTile::reduction_barrier_at);
};

/// A loader's or a multiplier's position in the ring. Each stage has a `full` and an `empty`
/// barrier.
template <class T>
struct Ring {
  uint32_t base;
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ uint32_t full() const { return base + (16 * slot); }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ uint32_t stage() const {
    return base + HopperTile::header_bytes + (slot * T::stage_bytes);
  }

  __device__ void wait_until_full() const { mbarrier_wait(full(), parity); }
  __device__ void wait_until_empty() const { mbarrier_wait(empty(), parity ^ 1); }

  __device__ void advance() {
    if (++slot < T::stages) return;
    slot = 0;
    parity ^= 1;
  }
};

}  // namespace tilewright::mx::on_cuda::hopper
