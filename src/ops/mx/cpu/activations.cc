#include "ops/mx/cpu/activations.h"

#include <bit>

namespace tilewright::mx {
namespace {

// A panel this deep stays in the L1 cache while its tokens are written one after another.
constexpr int64_t piece = 256;

void shuffle_block(const float* block, const Multiplier& multiplier, Word* words, int64_t stride) {
  const auto bits = [&](std::size_t slot) {
    return std::bit_cast<Word>(block[multiplier.order[slot]]);
  };
  if (multiplier.block_words == block_size) {
#pragma GCC unroll 32
    for (std::size_t slot = 0; slot < block_size; ++slot, words += stride) *words = bits(slot);
  } else {
#pragma GCC unroll 16
    for (std::size_t slot = 0; slot < block_size; slot += 2, words += stride) {
      *words = (bits(slot) >> 16) | (bits(slot + 1) & 0xffff0000);
    }
  }
}

void pack_piece(const RowReader& a, const Multiplier& multiplier, const PackedActivations& to,
                int64_t panel, Range cols) {
  const int64_t block_stride = to.block_words * to.panel_tokens;
  Word* first = to.at(panel * to.panel_tokens, cols.begin);
  alignas(Scratch::alignment) std::array<float, piece> values{};
  for (int64_t lane = 0; lane < to.panel_tokens; ++lane) {
    const int64_t row = to.rows.begin + (panel * to.panel_tokens) + lane;
    if (row < to.rows.end) a.read(row, cols, values.data());
    if (row == to.rows.end) values = {};
    for (int64_t block = 0; block < block_count(cols.size()); ++block) {
      shuffle_block(values.data() + (block * block_size), multiplier,
                    first + (block * block_stride) + lane, to.panel_tokens);
    }
  }
}

}  // namespace

PackedActivations packed_layout(const MatmulPlan& plan, const MatmulKernels& kernels,
                                const Multiplier& multiplier, Range rows) {
  const int64_t panel_tokens = plan.path == MatmulPlan::Path::blocked ? kernels.panel_tokens : 1;
  return {.rows = rows,
          .panel_tokens = panel_tokens,
          .panel_stride = block_count(plan.shape.k) * multiplier.block_words * panel_tokens,
          .block_words = multiplier.block_words};
}

void pack_activations(const cpu::Call& call, const RowReader& a, int64_t k,
                      const Multiplier& multiplier, std::span<const PackedActivations> parts) {
  const int64_t pieces = ceil_div(k, piece);
  int64_t units = 0;
  int64_t words = 0;
  for (const PackedActivations& part : parts) {
    units += part.panels() * pieces;
    words += part.panels() * part.panel_stride;
  }
  const int64_t workers = std::min(units, call.hardware(4 * words * bytes_of<Word>).workers);
  cpu::parallel_for(workers, [&](int64_t worker) {
    int64_t turn = worker;
    for (const PackedActivations& part : parts) {
      const Split split(part.panels() * pieces, workers);
      const Range share = turn < split.workers ? split.share(turn) : Range{};
      for (int64_t unit = share.begin; unit < share.end; ++unit) {
        pack_piece(a, multiplier, part, unit / pieces, nth_part(unit % pieces, piece, k));
      }
      turn = (turn + split.units) % workers;
    }
  });
}

}  // namespace tilewright::mx
