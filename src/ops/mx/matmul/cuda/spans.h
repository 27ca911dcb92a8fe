// How kernels learn of groups whose sizes the host never sees.
//
// One block cuts every group into spans of at most a tile's tokens, and lists them without gaps. A
// product is launched for as many spans as there could be, and its spare blocks leave at once. So
// an idle group's weights are never read, and a large group is shared among many blocks.
#pragma once

#include "core/anywhere.h"
#include "cuda/constants.h"

namespace tilewright::mx {

/// Consecutive tokens that meet one matrix.
struct alignas(16) Span {
  static constexpr int no_group = -1;  ///< Its results are zero.

  int64_t first;
  int count;  ///< None in a spare span.
  int group;
};

/// How groups of rows become spans of tokens.
struct Cut {
  int terms = 1;  ///< Tokens in a row.
  int tile_tokens = 1;
  int spans = 0;  ///< The most that there can be.
};

struct SpanList {
  Cut cut;
  Span* spans = nullptr;
};

/// Dense offsets or indices.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = false;

  TILEWRIGHT_ANYWHERE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int*>(data)[i];
  }
};

}  // namespace tilewright::mx
