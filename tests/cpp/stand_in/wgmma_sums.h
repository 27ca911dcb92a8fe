// The arithmetic of one warp's share of a wgmma: 16 rows by some tokens, over 32 bytes of K.
#pragma once

#include <array>

#include "wgmma.h"

namespace stand_in {

using OperandRow = std::array<std::uint8_t, 32>;

/// `sums` holds 16 values for each token, one for each row of `a`.
void add_products(WgmmaType type, const std::array<OperandRow, 16>& a,
                  std::span<const OperandRow> tokens, std::span<float> sums);

}  // namespace stand_in
