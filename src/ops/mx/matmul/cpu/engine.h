// What a CPU matrix engine is, and how one is chosen.
//
// An engine multiplies with one kind of arithmetic, such as float32 vectors or AMX tiles. Its file
// in engines/ makes an offer for the products that it applies to, and engine_table.cc ranks the
// offers. Plain, grouped and backward products, and the experts, all get their engine from there.
#pragma once

#include <optional>

#include "cpu/machine.h"
#include "ops/mx/format/cpu/stored_rows.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx::on_cpu {

enum class Direction : std::uint8_t {
  forward,   ///< Sums run along the stored rows of the weights.
  backward,  ///< Sums run across them.
};

/// As a count of terms: no sum of normal bfloat16 values is exact.
inline constexpr int too_small_for_terms = 0;

/// All that decides which engine a product gets.
struct ProductKind {
  Direction direction;
  MXFormat weights;
  int terms;  ///< How many bfloat16 values add up to an activation: 1, 2 or 3.
  Precision precision;
  Shape shape;

  /// Whether `fast` was asked for, and applies to these weights.
  constexpr bool may_round() const {
    return precision == Precision::fast && describe(weights).bits() == 4;
  }
};

/// One tile of a product, over a part of its depth.
struct TileProduct {
  StoredMatrix weights;

  const Word* activations;  ///< The tile's first panel, at that depth.
  int64_t panel_stride;
  int64_t tokens;  ///< The rows of the tile.

  /// Of the terms in each packed step, the first `used_terms` are multiplied.
  int terms;
  int used_terms;

  float* sums;
  int64_t sums_stride;
  bool adds;     ///< If not, this is the first part of the depth, and `sums` holds nothing yet.
  bool is_last;  ///< Until the last part, an engine may keep the sums in an order of its own.

  Word* decoded;  ///< The memory that the engine's geometry asks for.
};

struct Engine {
  Geometry geometry;

  /// Packs `steps` of one row. Decoding is cheapest if it may shuffle a step, so this does the
  /// same.
  void (*pack)(const float* values, int64_t steps, Word* words);

  void (*multiply)(const TileProduct& product);
};

/// The kernel table that an engine's file exports. `Name` only tells the files apart.
template <class Name>
struct Offer {
  /// It is null if the instruction set lacks this engine.
  std::optional<Engine> (*make)(const ProductKind& kind, const cpu::Machine& machine) = nullptr;
};

Engine choose_engine(const ProductKind& kind, const cpu::Machine& machine);

}  // namespace tilewright::mx::on_cpu
