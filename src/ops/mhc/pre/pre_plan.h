// Plans for the step before a sublayer.
#pragma once

#include "core/plan.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc {

/// Tokens that meet the weight in registers.
inline constexpr int64_t token_group = 4;

/// A projection adds this many columns of all streams in float32, and those sums in float64.
inline constexpr int64_t projection_piece = 512;

/// AMX multiplies this many tokens, mixes and columns at a time.
inline constexpr int64_t amx_side = 32;

/// On AMX, the most tokens that share one splitting of the weight into bfloat16 terms. In the
/// backward pass, the tokens whose part of the weight's gradient is summed in tiles.
inline constexpr int64_t amx_block = 128;

/// Whether AMX beats vectors. It must depend on the shape alone, since it changes the bits.
bool suits_amx(const PreShape& shape);

/// A *block* of tokens shares a pass over the weight. On vectors it stays in fast memory from its
/// projection to its reduction. On AMX it may be too long for that: a pass over the weight would
/// cost a short block more than reading its tokens twice does.
struct PrePlan {
  int64_t group;  ///< Tokens that meet the weight at once.
  int64_t block;  ///< Tokens.
  int64_t blocks;
  int64_t pieces;  ///< In a token.

  /// With few tokens a unit is one piece of one block, so that workers also divide the weight
  /// between them. Otherwise it is a group of tokens.
  bool shares_tokens;
  Split split;
};

/// For vectors. A block is one group if even that does not fit.
PrePlan make_pre_plan(const PreShape& shape, DType dtype, const Hardware& hardware);
PrePlan make_amx_pre_plan(const PreShape& shape, const Hardware& hardware);

/// Tokens that the backward pass multiplies at a time. It and the weight's rows are padded to
/// `panel_multiple`, which every register tile divides.
inline constexpr int64_t panel_tokens = 24;
inline constexpr int64_t panel_multiple = 12;

/// The most columns that the backward pass works on at a time.
inline constexpr int64_t widest_slice = 512;

/// A unit is a slice of one stream's columns, over a part of the tokens. Parts depend on the shape
/// alone, since each has its own sum for the weight's gradient.
struct PreBackwardPlan {
  int64_t slice;   ///< Columns.
  int64_t slices;  ///< In a stream.
  int64_t part;    ///< Tokens.
  int64_t parts;   ///< At least one.
  int64_t padded_mixes;
  Split split;

  /// Floats between a tile's rows: an odd number of cache lines, so that they share no sets.
  int64_t tile_stride() const { return slice + 16; }

  /// Slices of the weight, of a panel of x, and of the gradients of both.
  int64_t tile_floats() const { return 2 * (padded_mixes + panel_tokens) * tile_stride(); }
};

PreBackwardPlan make_pre_backward_plan(const PreShape& shape, const Hardware& hardware);

/// Its slices depend on the shape alone too, since the values in a slice decide whether tiles may
/// multiply it.
PreBackwardPlan make_amx_pre_backward_plan(const PreShape& shape, const Hardware& hardware);

}  // namespace tilewright::mhc
