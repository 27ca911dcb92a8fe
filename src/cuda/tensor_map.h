// What Hopper's copy engine (TMA) needs to know of a tensor.
#pragma once

#include "cuda/constants.h"

namespace tilewright::cuda {

/// Up to three axes of bytes, innermost first, and the box that one load fetches. A box 128 bytes
/// wide arrives swizzled, and what lies outside the tensor arrives as zeros.
struct ByteTensor {
  const void* data;  ///< The address and the strides must be multiples of 16.
  int rank;
  int64_t shape[3];
  int64_t strides[2];  ///< Of the second and third axes.
  int box[3];
};

/// A CUtensorMap.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

}  // namespace tilewright::cuda
