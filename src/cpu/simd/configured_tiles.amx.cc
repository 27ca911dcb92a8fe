// Borrowing a thread's tiles from whichever library had them.
#include "cpu/simd/amx.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

ConfiguredTiles::ConfiguredTiles() {
  static constexpr TileConfiguration whole_tiles{.palette = 1,
                                                 .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                                 .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  store_tile_configuration(&saved_);
  load_tile_configuration(&whole_tiles);
}

// Released tiles spare Linux 8 KiB at each context switch, and let the core sleep deeply.
ConfiguredTiles::~ConfiguredTiles() {
  saved_.palette != 0 ? load_tile_configuration(&saved_) : release_tiles();
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
