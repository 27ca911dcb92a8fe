// The CPU's plans for mhc_pre and its backward pass. A *mix* is one of the weight's R rows.
#pragma once

#include "core/plan.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc {

/// A *group* is the tokens that are multiplied by the weight at once. On vectors it has this many.
inline constexpr int64_t token_group = 4;

/// A *piece* is this many columns of all a token's streams. The projection sums a piece in float32
/// (on AMX, each stream's part of it), and adds those sums in float64.
inline constexpr int64_t projection_piece = 512;

/// AMX multiplies this many tokens, mixes and columns at a time.
inline constexpr int64_t amx_side = 32;

/// On AMX, splitting the weight into bfloat16 terms is costly, so up to this many tokens share one
/// splitting. In the backward pass, this many tokens' part of the weight's gradient is summed in
/// tiles at a time.
inline constexpr int64_t amx_block = 128;

/// Whether AMX is faster than vectors. The answer must depend on the shape alone, because the two
/// give different bits.
bool suits_amx(const PreShape& shape);

/// A *block* is the tokens that share one pass over the weight. On vectors, a block stays in fast
/// memory from its projection to its reduction. On AMX it may be too long for that, because reading
/// its tokens twice costs less than the extra passes over the weight that shorter blocks would
/// need.
struct PrePlan {
  int64_t group;  ///< Tokens in a group.
  int64_t block;  ///< Tokens in a block.
  int64_t blocks;
  int64_t pieces;  ///< Pieces in a token.

  /// True with few tokens. A unit is then one piece of one block, so that workers also divide the
  /// weight between them. Otherwise a unit is a group of tokens.
  bool shares_tokens;
  Split split;
};

/// The plan for vectors. A block has at least one group, even if that does not fit fast memory.
PrePlan make_pre_plan(const PreShape& shape, DType dtype, const Hardware& hardware);
PrePlan make_amx_pre_plan(const PreShape& shape, const Hardware& hardware);

/// A *panel* is the tokens that the backward pass multiplies at a time. The panel and the mixes are
/// padded to multiples of `panel_multiple`, which the height of every register tile divides.
inline constexpr int64_t panel_tokens = 24;
inline constexpr int64_t panel_multiple = 12;

/// The most columns that the backward pass works on at a time.
inline constexpr int64_t widest_slice = 512;

/// A unit is a *slice* of one stream's columns, over a *part* of the tokens. Each part sums its own
/// gradient of the weight in float32, over up to about 4096 tokens, and the parts are added in
/// float64. Parts therefore depend on the shape alone.
struct PreBackwardPlan {
  int64_t slice;   ///< Columns in a slice.
  int64_t slices;  ///< Slices in a stream.
  int64_t part;    ///< Tokens in a part.
  int64_t parts;   ///< At least one.
  int64_t padded_mixes;
  Split split;

  /// Floats from one row of a tile to the next. It is an odd number of cache lines, which spreads
  /// the rows over the cache's sets.
  int64_t tile_stride() const { return slice + 16; }

  /// A worker's buffer holds a slice of the weight, of a panel of x, and of the gradients of both.
  int64_t tile_floats() const { return 2 * (padded_mixes + panel_tokens) * tile_stride(); }
};

PreBackwardPlan make_pre_backward_plan(const PreShape& shape, const Hardware& hardware);

/// On AMX the slices also depend on the shape alone, because the values in a slice decide whether
/// tiles or vectors multiply it.
PreBackwardPlan make_amx_pre_backward_plan(const PreShape& shape, const Hardware& hardware);

}  // namespace tilewright::mhc
