// How kernels learn of groups whose sizes the host never sees.
//
// One block cuts every group into bands of at most a tile's tokens, and lists them without gaps. A
// product is launched for as many bands as there could be, and its spare blocks exit at once. So an
// empty group's weights are never read, and a large group is shared among many blocks.
#pragma once

#include "core/anywhere.h"
#include "cuda/constants.h"

namespace tilewright::mx::on_cuda {

/// The threads of the one block that lists the bands.
inline constexpr int list_threads = 512;

/// Consecutive tokens of one group, which are multiplied together.
struct alignas(16) Band {
  static constexpr int no_group = -1;  ///< Marks rows that are in no group, whose results are zero.

  int64_t first;
  int count;  ///< It is zero in a spare band.
  int group;
};

/// How groups of rows become bands of tokens.
struct Cut {
  int terms = 1;  ///< Each term of a row is a token.
  int tile_tokens = 1;
  int bands = 0;  ///< The most that there can be.
};

struct BandList {
  Cut cut;
  Band* bands = nullptr;
};

/// Dense offsets or indices.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = false;

  TILEWRIGHT_ANYWHERE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int*>(data)[i];
  }
};

}  // namespace tilewright::mx::on_cuda
