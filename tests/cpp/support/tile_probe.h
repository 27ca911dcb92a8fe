// AMX's instructions for tests, which are not compiled for them: the real ones or the emulated.
#pragma once

#include <array>
#include <cstdint>

namespace tilewright::test {

struct TileProbe {
  using Configuration = std::array<std::uint8_t, 64>;

  struct Operands {
    float sums[16][16];
    std::uint16_t left[16][32];
    std::uint16_t right[16][32];
  };

  void (*configure)(const Configuration& configuration);
  Configuration (*configuration)();
  void (*zero_last_tile)();

  /// Configures the tiles for itself.
  void (*multiply)(Operands& operands);
};

}  // namespace tilewright::test
