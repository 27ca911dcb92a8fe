// The small AMX kernels with which tests probe the tile instructions.
#include "support/tile_probe.h"

#include "cpu/simd/simd.h"

namespace tilewright::test {
namespace {

using namespace simd;

void configure(const TileProbe::Configuration& bytes) { load_tile_configuration(&bytes); }

TileProbe::Configuration configuration() {
  TileProbe::Configuration bytes;
  store_tile_configuration(&bytes);
  return bytes;
}

void zero_last_tile() { zero_tile<7>(); }

void multiply(TileProbe::Operands& operands) {
  const ConfiguredTiles tiles;
  load_tile<0>(operands.sums);
  load_tile<1>(operands.left);
  load_tile_once<2>(operands.right);
  multiply_tiles<0, 1, 2>();
  store_tile<0>(operands.sums);
}

constexpr TileProbe tile_probe{configure, configuration, zero_last_tile, multiply};

}  // namespace
}  // namespace tilewright::test

TILEWRIGHT_EXPORT_KERNELS(test::tile_probe);
