// Chooses the portable tier's tile and split-K.
#include "ops/mx/matmul/cuda/portable_plan.h"

#include <algorithm>

#include "cuda/residency.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx::on_cuda {
namespace {

/// Returns the smallest tile that holds `tokens`, or else the largest that the GPU has room for.
int tile_for(const char* op, int64_t tokens, const cuda::Gpu& gpu) {
  const auto fits = [&](int tile) {
    return 2 * portable_tile(tile).stage_bytes() <= gpu.shared_memory;
  };
  if (!fits(0)) {
    throw ValueError(text(op, ": shared memory must hold one tile of ",
                          2 * portable_tile(0).stage_bytes(), " bytes, got ", gpu.shared_memory));
  }
  int tile = 0;
  while (tile + 1 < std::ssize(portable_tiles) && portable_tile(tile).tokens < tokens &&
         fits(tile + 1)) {
    ++tile;
  }
  return tile;
}

}  // namespace

cuda::Launch PortableChoice::launch(int64_t tiles) const {
  return {.kernel = "mma",
          .blocks = tiles * split_k,
          .threads = PortableTile::warps * cuda::warp_size,
          .shared_bytes = 2 * int64_t{shape().stage_bytes()}};
}

int PortableChoice::resident(MXFormat format, const cuda::Gpu& gpu) const {
  return cuda::resident_blocks(gpu, launch(1), shape().bound(format));
}

// K is split until the tiles fill the GPU, as long as each part keeps two stages.
PortableChoice choose_portable(const char* op, const Workload& work, const cuda::Gpu& gpu) {
  PortableChoice choice{.tile = tile_for(op, work.most_tokens, gpu)};
  const PortableTile& tile = choice.shape();
  const int64_t room = gpu.multiprocessors * choice.resident(work.format, gpu);
  const int64_t tiles = std::max<int64_t>(work.tiles(tile.rows(), tile.tokens), 1);
  const int64_t max_split_k = std::clamp<int64_t>(choice.stages(work.k) / 2, 1, 16);
  choice.split_k = static_cast<int>(std::clamp<int64_t>(room / tiles, 1, max_split_k));
  return choice;
}

}  // namespace tilewright::mx::on_cuda
