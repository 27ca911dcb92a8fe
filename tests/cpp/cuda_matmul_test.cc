// What only a GPU does for mx_matmul: each tier's tiles, split-K and rounds.
#include "cuda/devices.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_GPU_SUITE(PortableMatmul, cuda::Tier::portable);
TILEWRIGHT_GPU_SUITE(HopperMatmul, cuda::Tier::hopper);

TEST_P(PortableMatmul, EveryTileMatchesReference) {
  Random random(0);
  for (const MXFormat format : all_formats) {
    for (int tile = 0; tile < std::ssize(mx::gpu::portable_tiles); ++tile) {
      const mx::gpu::PortableTile& shape = mx::gpu::portable_tiles[static_cast<std::size_t>(tile)];
      random.layout = tile % 2 == 0 ? Layout::aligned : Layout::any;
      mx::gpu::forced_tile = {tile, 1};
      check_matmul(random, {shape.tokens + 1}, shape.rows() + random.between(1, 2), 288, format);
      mx::gpu::forced_tile = {tile, 3};
      check_matmul(random, {3}, 19, random.between(1100, 1300), format);
    }
  }
  mx::gpu::forced_tile.reset();
}

TEST_P(PortableMatmul, ManyRowsTakeSeveralRounds) {
  Random random(0);
  random.layout = Layout::aligned;
  ASSERT_LT(mx::gpu::make_cuda_matmul_plan({.shape = {65600, 1, 1}}, cuda::Gpu::h100()).round_rows,
            65600);
  const Tensor a = normal_tensor(DType::bfloat16, {65600, 1}, random);
  const Packed b = random_packed(MXFormat::e2m1, {1}, 1, random);
  const Tensor out(DType::float32, {65600, 1});
  mx_matmul(a, b.view, out);
  EXPECT_TRUE(
      close(out.values(), mx::matmul_reference({TensorView(a), b.view, {}}), DType::float32));
}

// Several tiles each way, more stages than the ring holds, and clusters of any size.
TEST_P(HopperMatmul, EveryTileMatchesReference) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  for (int tile = 0; tile < std::ssize(mx::gpu::hopper_tiles); ++tile) {
    SCOPED_TRACE(text("tile ", tile));
    const mx::gpu::HopperTile& shape = mx::gpu::hopper_tiles[static_cast<std::size_t>(tile)];
    const auto check = [&](int64_t m, int64_t n, int64_t stages, int split) {
      const int64_t k = (stages * shape.chunks * mx::gpu::chunk_size) - (32 * random.between(0, 3));
      mx::gpu::forced_tile = {tile, split};
      if (shape.folded) return check_fast(random, m, n, k);
      check_matmul(random, {m}, n, k, MXFormat::e2m1);
    };
    check(shape.tokens + 1, shape.rows() + random.between(1, 2), 1, 1);
    check(shape.tokens - 3, 7, shape.stages() + 2, 1);
    check(shape.tokens - 1, 10, 9 - (tile % 7), 8 - (tile % 7));
  }
  mx::gpu::forced_tile.reset();
}

TEST_P(HopperMatmul, BlocksPersistOverSeveralTiles) {
  Random random(0);
  random.layout = Layout::aligned;
  const int64_t tiles = cuda::installation().gpus[0].multiprocessors + 3;
  mx::gpu::forced_tile = {2, 1};
  check_matmul(random, {(16 * tiles) - 5}, 30, 288, MXFormat::e2m1);
  mx::gpu::forced_tile.reset();
}

}  // namespace
}  // namespace tilewright::test
