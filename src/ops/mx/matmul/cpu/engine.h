// What a CPU matrix engine is, and how one is chosen.
//
// An engine multiplies with one kind of arithmetic, such as float32 vectors or AMX tiles. Its file
// in engines/ makes an offer for the products that it applies to, and engine_table.cc ranks the
// offers. Plain, grouped and backward products, and the experts, all get their engine from there.
//
// Engines use these words:
//
//   token       a row of the activations
//   depth       the axis that a product sums over
//   step        the elements of a row that are decoded or packed at once, usually 32
//   word        32 bits of a packed or decoded operand
//   panel       a piece of an operand, laid out for the innermost loop
//   term        one of the bfloat16 values that add up to an activation exactly
//   tile        the part of the result that a worker computes at once (or an AMX register)
//
// Every engine reads the weights as they are stored, decodes them a step at a time, and leaves
// float32 sums. It has a loop for few rows, a blocked one and a backward one, or some of those.
// The bfloat16 engine also runs forward products of many rows on its backward loop.
#pragma once

#include <optional>

#include "cpu/machine.h"
#include "ops/mx/format/cpu/stored_rows.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx::on_cpu {

enum class Direction : std::uint8_t {
  forward,   ///< Sums run along the stored rows of the weights.
  backward,  ///< Sums run across the stored rows of the weights.
};

/// Takes the place of a count of terms when some activation is so small that one of its terms would
/// be subnormal, which AMX would flush to zero.
inline constexpr int too_small_for_terms = 0;

/// All that decides which engine a product gets.
struct ProductKind {
  Direction direction;
  MXFormat weights;
  int terms;  ///< How many terms make an activation: 1, 2, 3 or `too_small_for_terms`.
  Precision precision;
  Shape shape;

  /// Whether `fast` was asked for, and applies to these weights.
  constexpr bool may_round() const {
    return precision == Precision::fast && describe(weights).bits() == 4;
  }
};

/// The job of one call of an engine: one tile of a product, over a part of its depth.
struct TileProduct {
  StoredMatrix weights;

  const Word* activations;  ///< The tile's first panel, at the start of this part of the depth.
  int64_t panel_stride;
  int64_t tokens;  ///< The rows of the tile.

  /// Each packed step holds `terms` terms, of which the first `used_terms` are multiplied.
  int terms;
  int used_terms;

  float* sums;
  int64_t sums_stride;
  bool adds;     ///< Whether to add to `sums`. It is false for the first part of the depth.
  bool is_last;  ///< Until the last part, an engine may keep the sums in an order of its own.

  Word* decoded;  ///< Room for decoded weights, if the engine's geometry asks for any.
};

struct Engine {
  Geometry geometry;

  /// Packs `steps` steps of one row of activations. Weights decode fastest if each step may be
  /// shuffled, so this shuffles the activations in the same way.
  void (*pack)(const float* values, int64_t steps, Word* words);

  void (*multiply)(const TileProduct& product);
};

/// The kernel table that an engine's file exports. `Name` only tells the files apart.
template <class Name>
struct Offer {
  /// Returns the engine, or nothing if it does not apply to `kind`. The pointer is null if the
  /// instruction set lacks this engine.
  std::optional<Engine> (*make)(const ProductKind& kind, const cpu::Machine& machine) = nullptr;
};

Engine choose_engine(const ProductKind& kind, const cpu::Machine& machine);

}  // namespace tilewright::mx::on_cpu
