// The backward product on AMX tiles.
//
// The incoming gradient is the left operand, with each token's steps packed in a row. The weights
// are the right operand, decoded in pairs of rows. A panel of 32 columns stays in the L1 cache
// while the tokens pass.
#pragma once

#include "ops/mx/matmul/cpu/engines/amx_registers.h"
#include "ops/mx/matmul/cpu/loops/backward_panels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Multiplies `token_tiles` times 16 tokens, starting at `token`, by the panel whose columns start
/// at `col`.
template <int token_tiles>
TILEWRIGHT_INLINE void multiply_backward_group(const mx::on_cpu::TileProduct& product,
                                               const mx::Word* panel, int64_t token, int64_t col) {
  constexpr int64_t panel_row_bytes = pack_size * bytes_of<mx::Word>;
  const int64_t token_bytes = product.panel_stride * bytes_of<mx::Word>;
  const SumTiles<token_tiles, 2> sums(product.sums + (token * product.sums_stride) + col,
                                      product.sums_stride, product.adds);
  for (int64_t step = 0; step * decode_step < product.weights.rows;
       ++step, panel += 2 * tile_words) {
    const mx::Word* tokens =
        product.activations + (token * product.panel_stride) + (step * product.terms * lanes);
    load_tile<right_tile>(panel, panel_row_bytes);
    for (int term = 0; term < product.used_terms; ++term, tokens += lanes) {
      load_tile_once<left_tile>(tokens, token_bytes);
      multiply_into<0, 0>();
      if (term == 0) load_tile<right_tile + 1>(panel + lanes, panel_row_bytes);
      multiply_into<0, 1>();
      if constexpr (token_tiles == 2) {
        load_tile_once<left_tile + 1>(tokens + (tile_rows * product.panel_stride), token_bytes);
        multiply_into<1, 0>();
        multiply_into<1, 1>();
      }
    }
  }
  sums.store();
}

template <MXFormat format>
void multiply_backward_on_tiles(const mx::on_cpu::TileProduct& given) {
  // The compiler assumes that tile instructions change any memory, so only a local copy can stay in
  // registers.
  const mx::on_cpu::TileProduct product = given;
  const int64_t words = ceil_div(product.weights.rows, decode_step) * lanes;
  decode_bfloat16_panels<format>(given.weights, words, product.decoded);

  const ConfiguredTiles tiles;
  const mx::Word* panel = product.decoded;
  for (int64_t col = 0; col < product.weights.length;
       col += pack_size, panel += backward_panel_stride(words)) {
    for (int64_t token = 0; token < product.tokens; token += 2 * tile_rows) {
      product.tokens - token > tile_rows ? multiply_backward_group<2>(product, panel, token, col)
                                         : multiply_backward_group<1>(product, panel, token, col);
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
