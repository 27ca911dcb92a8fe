// Sorting on a GPU.
#pragma once

#include "core/scratch.h"
#include "cuda/runtime.h"

namespace tilewright::cuda {

struct Pairs {
  uint32_t* keys;
  std::int32_t* values;
};

/// Sorts `count` pairs, stably, by the lowest `bits` bits of their keys.
void sort_pairs(const Stream& stream, Scratch& scratch, Pairs from, Pairs to, int count, int bits);

}  // namespace tilewright::cuda
