// Emulates AMX's tile registers and instructions, as tile_unit.h describes.
#include "tile_unit.h"

#include <xmmintrin.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulation {
namespace {

// The limits of palette 1.
constexpr int tile_count = 8;
constexpr int max_rows = 16;
constexpr int max_row_bytes = 64;

struct Configuration {
  std::uint8_t palette;
  std::uint8_t start_row;
  std::uint8_t reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};
static_assert(sizeof(Configuration) == 64);

struct Tile {
  int rows;
  int row_bytes;
  unsigned char bytes[max_rows][max_row_bytes];  ///< Zero outside its shape.
};

struct Unit {
  Configuration configuration;
  Tile tiles[tile_count];
};

thread_local Unit unit;

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s\n", complaint);
  std::abort();
}

Tile& configured_tile(int number) {
  require(number >= 0 && number < tile_count, "there is no such tile");
  require(unit.tiles[number].rows > 0, "the tile is not configured");
  return unit.tiles[number];
}

Tile& tile_of_whole_words(int number) {
  Tile& tile = configured_tile(number);
  require(tile.row_bytes % 4 == 0, "the tile's rows are not whole words");
  return tile;
}

/// The row at which an interrupted load or store resumes. Every instruction resets it.
int take_start_row() {
  const int row = unit.configuration.start_row;
  unit.configuration.start_row = 0;
  return row;
}

/// Sums the products of even and of odd elements apart, and adds their total to `sums` last.
///
/// A product of two bfloat16 is exact in a double. Its sum with a float is rounded twice here, but
/// both have at most 24 bits, and a double has enough more that a fused operation gives the same.
/// The function touches nothing but tiles, and sanitizers would keep it from being vectorised.
[[gnu::noinline]] __attribute__((no_sanitize("address", "undefined"))) void add_products(
    Tile& sums, const Tile& left, const Tile& right) {
  constexpr int width = max_row_bytes / 2;
  double a[max_rows][width];
  double b[max_rows][width];
  for (int row = 0; row < max_rows; ++row) {
    std::uint16_t halves[2][width];
    __builtin_memcpy(halves[0], left.bytes[row], max_row_bytes);
    __builtin_memcpy(halves[1], right.bytes[row], max_row_bytes);
    for (int i = 0; i < width; ++i) {
      a[row][i] = __builtin_bit_cast(float, std::uint32_t{halves[0][i]} << 16);
      b[row][(i % 2 * width / 2) + (i / 2)] =
          __builtin_bit_cast(float, std::uint32_t{halves[1][i]} << 16);
    }
  }
  for (int m = 0; m < sums.rows; ++m) {
    float partial[2][width / 2] = {};
    for (int k = 0; k < 2 * right.rows; ++k) {
      float* own = partial[k % 2];
      const double* factors = &b[k / 2][k % 2 * width / 2];
#pragma GCC unroll 1  // or GCC unrolls it first, and then fails to vectorise it
      for (int n = 0; n < width / 2; ++n)
        own[n] = static_cast<float>(own[n] + (a[m][k] * factors[n]));
    }
    float totals[width / 2];
    __builtin_memcpy(totals, sums.bytes[m], max_row_bytes);
    for (int n = 0; n < sums.row_bytes / 4; ++n) totals[n] += partial[0][n] + partial[1][n];
    __builtin_memcpy(sums.bytes[m], totals, max_row_bytes);
  }
}

}  // namespace

void ldtilecfg(const void* from) {
  Configuration wanted;
  std::memcpy(&wanted, from, sizeof wanted);
  tilerelease();
  if (wanted.palette == 0) return;
  require(wanted.palette == 1, "there is no such palette");
  require(std::ranges::all_of(wanted.reserved, [](int byte) { return byte == 0; }),
          "the configuration's reserved bytes are not zero");
  for (int i = 0; i < 16; ++i) {
    const int rows = wanted.rows[i];
    const int row_bytes = wanted.row_bytes[i];
    require((rows == 0) == (row_bytes == 0), "a tile has only one of its two sizes");
    if (rows == 0) continue;
    require(i < tile_count, "there is no such tile");
    require(rows <= max_rows && row_bytes <= max_row_bytes, "a tile is too large");
    unit.tiles[i].rows = rows;
    unit.tiles[i].row_bytes = row_bytes;
  }
  unit.configuration = wanted;
}

void sttilecfg(void* to) { std::memcpy(to, &unit.configuration, sizeof(Configuration)); }

void tilerelease() { unit = {}; }

void tileloadd(int tile, const void* from, std::int64_t stride) {
  Tile& own = tile_of_whole_words(tile);
  for (int row = take_start_row(); row < own.rows; ++row) {
    std::memcpy(own.bytes[row], static_cast<const char*>(from) + (row * stride), own.row_bytes);
  }
}

void tilestored(int tile, void* to, std::int64_t stride) {
  const Tile& own = tile_of_whole_words(tile);
  for (int row = take_start_row(); row < own.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + (row * stride), own.bytes[row], own.row_bytes);
  }
}

void tilezero(int tile) {
  std::memset(configured_tile(tile).bytes, 0, sizeof(Tile::bytes));
  take_start_row();
}

void tdpbf16ps(int sums, int left, int right) {
  require(sums != left && sums != right && left != right, "two operands are the same tile");
  Tile& c = tile_of_whole_words(sums);
  const Tile& a = tile_of_whole_words(left);
  const Tile& b = tile_of_whole_words(right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
          "the operands' shapes do not match");
  take_start_row();

  constexpr unsigned to_nearest_without_subnormals = 0x9fc0;
  const unsigned callers_mode = _mm_getcsr();
  _mm_setcsr(to_nearest_without_subnormals);
  add_products(c, a, b);
  _mm_setcsr(callers_mode);
}

}  // namespace emulation
