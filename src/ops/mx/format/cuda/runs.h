// The sizes in which a GPU decodes weights. A *run* is the piece of a row that one lane loads and
// decodes. It has the same length in every format, so that one order of packed activations serves
// them all.
#pragma once

#include "ops/mx/format/mx_format.h"

namespace tilewright::mx::on_cuda {

inline constexpr int run_size = 32;

/// Kernels decode a run eight elements at a time.
inline constexpr int octet_size = 8;

/// A format's sizes, as constants that device code can use.
template <MXFormat format>
struct Run {
  static constexpr int bits = describe(format).bits();  ///< Of an element.
  static constexpr int block_size = static_cast<int>(describe(format).block);
  static constexpr int blocks = run_size / block_size;
  static constexpr int words = run_size * bits / 32;
  static constexpr int block_words = words / blocks;
  static constexpr int octet_words = octet_size * bits / 32;

  static_assert(run_size % block_size == 0 && block_size % octet_size == 0);
};

}  // namespace tilewright::mx::on_cuda
