// The CPU's plans for mhc_post and its backward pass.
#pragma once

#include "core/row_plan.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc {

/// Fast memory for one column of a token: n streams in, n out, and the sublayer's output.
inline int64_t column_bytes(const Shape& shape, DType dtype) {
  return ((2 * shape.streams) + 1) * size_of(dtype);
}

/// A plan over [tokens, D]. A unit is a token or, with few tokens, a slice of D. A tile holds all n
/// streams, which is what makes `out = x` safe.
RowPlan make_post_plan(const Shape& shape, DType dtype, const Hardware& hardware);

/// A unit is a token or, with fewer than 256 tokens, a *piece* of its columns. Pieces depend on the
/// shape alone, because they decide how the sums are grouped.
struct PostBackwardPlan {
  int64_t piece;   ///< Columns in a piece.
  int64_t pieces;  ///< Pieces in a token; at least one.
  Split split;
};

PostBackwardPlan make_post_backward_plan(const Shape& shape, int64_t workers);

}  // namespace tilewright::mhc
