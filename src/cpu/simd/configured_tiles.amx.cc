// Saves and restores a thread's tile configuration, which another library may be using.
#include "cpu/simd/amx.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

ConfiguredTiles::ConfiguredTiles() {
  static constexpr TileConfiguration whole_tiles{.palette = 1,
                                                 .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                                 .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  store_tile_configuration(&saved_);
  load_tile_configuration(&whole_tiles);
}

// If no other library had configured the tiles, we release them. Linux then saves 8 KiB less at
// each context switch, and the core can sleep deeply.
ConfiguredTiles::~ConfiguredTiles() {
  saved_.palette != 0 ? load_tile_configuration(&saved_) : release_tiles();
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
