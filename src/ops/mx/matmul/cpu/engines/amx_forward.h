// The forward product on AMX tiles.
//
// The result is computed transposed. A step of a weight row decodes to one row of a tile register,
// so weights are the left operand and need no transposing. A panel of 16 tokens is the right
// operand, with a tile for each term of each step. If the weights have too few rows to fill a tile,
// the spare rows are not decoded and their sums are ignored.
#pragma once

#include "ops/mx/format/cpu/step_decoders.h"
#include "ops/mx/matmul/cpu/engines/amx_registers.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

// ---- Up to 32 tokens: sums stay in tiles over the whole depth, and each weight is used once.

/// Prefetches the next 16 rows of weights in the order in which they are stored. The kernel itself
/// reads them as 16 short streams, which would not keep memory busy.
class RowPrefetcher {
 public:
  RowPrefetcher(const std::uint8_t* rows, int64_t stride, int64_t row_bytes)
      : rows_(rows), row_(tile_rows * stride), stride_(stride), row_bytes_(row_bytes) {}

  TILEWRIGHT_INLINE void fetch(int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += cache_line) prefetch(rows_, row_ + at_ + line);
    for (at_ += bytes; at_ >= row_bytes_; at_ -= row_bytes_) row_ += stride_;
  }

 private:
  const std::uint8_t* rows_;
  int64_t row_;
  int64_t stride_;
  int64_t row_bytes_;
  int64_t at_ = 0;
};

/// Multiplies up to 16 weight rows, starting at `first_row`, by `token_tiles` panels of tokens.
template <MXFormat format, int token_tiles>
[[gnu::flatten]] void multiply_row_tile(const mx::on_cpu::TileProduct& product, int64_t first_row) {
  constexpr int64_t step_bytes = mx::data_bytes(format, decode_step);
  constexpr int64_t step_scales = blocks_per_step<format>;
  constexpr int64_t ring_size = 4;
  // Weights are decoded this many steps early, because a tile load would wait for recent stores.
  constexpr int64_t ahead = 2;

  const auto [data, data_stride, scale, scale_stride, all_rows, length] = product.weights;
  const std::uint8_t* codes = data + (first_row * data_stride);
  const std::uint8_t* scales = scale + (first_row * scale_stride);
  const int64_t rows = min<int64_t>(tile_rows, all_rows - first_row);
  const int64_t steps = ceil_div(length, decode_step);
  RowPrefetcher next_codes(codes, data_stride, mx::data_bytes(format, length));
  RowPrefetcher next_scales(scales, scale_stride, mx::block_count(format, length));

  F32 ring[ring_size][tile_rows];
  const auto decode = [&, data_step = data_stride, scale_step = scale_stride,
                       all = length](int64_t step) {
    next_codes.fetch(tile_rows * step_bytes);
    if (step * step_scales % 4 == 0) next_scales.fetch(cache_line);
    const std::uint8_t* own_codes = codes + (step * step_bytes);
    const std::uint8_t* own_scales = scales + (step * step_scales);
    F32* tile = ring[step % ring_size];
    const int64_t count = all - (step * decode_step);
    if (rows == tile_rows && count >= decode_step) [[likely]] {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < tile_rows; ++r) {
        // Without this barrier, GCC keeps 32 separate pointers, and spills them to the stack.
        asm("" : "+r"(own_codes), "+r"(own_scales));
        tile[r] = BFloat16Decoder<format>::decode(own_codes, own_scales)[0];
        if (r + 1 < tile_rows) own_codes += data_step, own_scales += scale_step;
      }
      return;
    }
    for (int64_t r = 0; r < rows; ++r) {
      for_each_step<format>(
          own_codes + (r * data_step), own_scales + (r * scale_step), min(count, decode_step),
          [&](int64_t, const std::uint8_t* step_codes, const std::uint8_t* its_scales) {
            tile[r] = BFloat16Decoder<format>::decode(step_codes, its_scales)[0];
          });
    }
  };

  const SumTiles<1, token_tiles> sums(product.sums + (first_row * product.sums_stride),
                                      product.sums_stride, product.adds);
  for (int64_t step = -ahead; step < steps; ++step) {
    if (step >= 0) {
      const mx::Word* tokens = product.activations + (step * product.terms * tile_words);
      load_tile<left_tile>(ring[step % ring_size]);
      for (int term = 0; term < product.used_terms; ++term, tokens += tile_words) {
        load_tile_once<right_tile>(tokens);
        multiply_into<0, 0>();
        if constexpr (token_tiles == 2) {
          load_tile_once<right_tile + 1>(tokens + product.panel_stride);
          multiply_into<0, 1>();
        }
      }
    }
    if (step + ahead < steps) decode(step + ahead);
  }
  sums.store();
}

template <MXFormat format>
void multiply_few_tokens(const mx::on_cpu::TileProduct& product) {
  const ConfiguredTiles tiles;
  for (int64_t row = 0; row < product.weights.rows; row += tile_rows) {
    product.tokens <= tile_rows ? multiply_row_tile<format, 1>(product, row)
                                : multiply_row_tile<format, 2>(product, row);
  }
}

// ---- More tokens: they stay in the L2 cache, and a decoded panel of weights in the L1 cache.

inline constexpr int64_t panel_weight_rows = 2 * tile_rows;
// Two panels of this depth fit the L1 cache beside the sums.
inline constexpr int64_t panel_steps = 8;
inline constexpr int64_t panel_depth = panel_steps * decode_step;

using WeightPanel = F32[panel_steps][panel_weight_rows];

/// Decodes a panel a row at a time, so that the work can be spread between the multiplications.
template <MXFormat format>
class PanelDecoder {
 public:
  /// If the weights have no row `first_row`, there is nothing to do.
  PanelDecoder(const mx::on_cpu::StoredMatrix& weights, int64_t first_row, int64_t first_col,
               WeightPanel& panel)
      : weights_(weights),
        codes_((first_row * weights.data_stride) + mx::data_bytes(format, first_col)),
        scales_((first_row * weights.scale_stride) + mx::block_count(format, first_col)),
        rows_(min(panel_weight_rows, weights.rows - first_row)),
        length_(min(panel_depth, weights.length - first_col)),
        panel_(panel) {}

  bool is_done() const { return row_ >= rows_; }

  TILEWRIGHT_INLINE void decode_row() {
    const std::uint8_t* codes = weights_.data + codes_;
    const std::uint8_t* scales = weights_.scale + scales_;
    constexpr int64_t row_bytes = mx::data_bytes(format, panel_depth);
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < row_bytes; at += cache_line) {
      prefetch(codes, (panel_weight_rows * weights_.data_stride) + at);
    }
    prefetch(scales, panel_weight_rows * weights_.scale_stride);
    const auto decode = [column = &panel_[0][row_]](int64_t step, const std::uint8_t* own_codes,
                                                    const std::uint8_t* own_scales) {
      column[step * panel_weight_rows] = BFloat16Decoder<format>::decode(own_codes, own_scales)[0];
    };
    // With a constant length, the loop unrolls.
    length_ == panel_depth ? for_each_step<format>(codes, scales, panel_depth, decode)
                           : for_each_step<format>(codes, scales, length_, decode);
    codes_ += weights_.data_stride;
    scales_ += weights_.scale_stride;
    ++row_;
  }

 private:
  const mx::on_cpu::StoredMatrix& weights_;
  int64_t codes_;
  int64_t scales_;
  int64_t rows_;
  int64_t length_;
  WeightPanel& panel_;
  int64_t row_ = 0;
};

/// Multiplies one step of 32 weight rows by `token_tiles` panels of tokens. Each load is followed
/// by the first product that needs it, so that loads and products overlap.
template <int token_tiles>
TILEWRIGHT_INLINE void multiply_step(const F32* weights, const mx::Word* tokens,
                                     int64_t panel_stride, int used_terms) {
  load_tile<left_tile>(weights);
  for (int term = 0; term < used_terms; ++term, tokens += tile_words) {
    load_tile_once<right_tile>(tokens);
    multiply_into<0, 0>();
    if (term == 0) load_tile<left_tile + 1>(weights + tile_rows);
    multiply_into<1, 0>();
    if constexpr (token_tiles == 2) {
      load_tile_once<right_tile + 1>(tokens + panel_stride);
      multiply_into<0, 1>();
      multiply_into<1, 1>();
    }
  }
}

template <MXFormat format>
[[gnu::flatten]] void multiply_many_tokens(const mx::on_cpu::TileProduct& given) {
  // The compiler assumes that tile instructions change any memory, so only a local copy can stay in
  // registers.
  const mx::on_cpu::TileProduct product = given;
  const mx::on_cpu::StoredMatrix& weights = product.weights;
  const int64_t groups = ceil_div(product.tokens, 2 * tile_rows);
  const ConfiguredTiles tiles;
  WeightPanel panels[2];
  int side = 0;
  for (PanelDecoder<format> first(weights, 0, 0, panels[side]); !first.is_done();)
    first.decode_row();

  for (int64_t row = 0; row < weights.rows; row += panel_weight_rows) {
    for (int64_t col = 0; col < weights.length; col += panel_depth, side ^= 1) {
      const int64_t steps = ceil_div(min(panel_depth, weights.length - col), decode_step);
      const bool is_last = col + panel_depth >= weights.length;
      PanelDecoder<format> next(weights, is_last ? row + panel_weight_rows : row,
                                is_last ? 0 : col + panel_depth, panels[side ^ 1]);

      // The next panel's rows are decoded at even intervals among this panel's steps. Each step
      // earns credit, and each decoded row spends some.
      int64_t credit = 0;
      const auto multiply_group = [&]<int token_tiles>(int64_t token) {
        const SumTiles<2, token_tiles> sums(product.sums + (row * product.sums_stride) + token,
                                            product.sums_stride, product.adds || col > 0);
        const int64_t step_words = product.terms * tile_words;
        const mx::Word* tokens = product.activations + (token / tile_rows * product.panel_stride) +
                                 (col / decode_step * step_words);
        for (int64_t step = 0; step < steps; ++step) {
          multiply_step<token_tiles>(panels[side][step], tokens + (step * step_words),
                                     product.panel_stride, product.used_terms);
          for (credit += panel_weight_rows; credit >= groups * steps && !next.is_done();
               credit -= groups * steps)
            next.decode_row();
        }
        sums.store();
      };
      for (int64_t token = 0; token < product.tokens; token += 2 * tile_rows) {
        product.tokens - token > tile_rows ? multiply_group.template operator()<2>(token)
                                           : multiply_group.template operator()<1>(token);
      }
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
