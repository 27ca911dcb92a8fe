#include "ops/mx/matmul/cpu/activations.h"

#include <array>

namespace tilewright::mx {
namespace {

// A panel this deep stays in the L1 cache while its tokens are written one after another.
constexpr int64_t piece = 256;

static_assert(piece % MatmulPlan::depth_granule == 0);

void pack_piece(const RowReader& a, const PackedActivations& to, int64_t panel, Range cols) {
  Word* first = to.at(panel * to.panel_tokens, cols.begin);
  alignas(Scratch::alignment) std::array<float, piece> values{};
  for (int64_t lane = 0; lane < to.panel_tokens; ++lane) {
    const int64_t row = to.rows.begin + (panel * to.panel_tokens) + lane;
    if (row < to.rows.end) a.read(row, cols, values.data());
    if (row == to.rows.end) values = {};
    to.path->pack(values.data(), cols.size(), first + lane, to.panel_tokens);
  }
}

}  // namespace

PackedActivations packed_layout(const MatmulPlan& plan, const MatmulKernels& kernels,
                                const Multiplier& multiplier, Range rows) {
  const bool blocked = plan.path == MatmulPlan::Path::blocked;
  const int64_t panel_tokens = blocked ? kernels.panel_tokens : 1;
  const PathKernels& path = blocked ? multiplier.blocked : multiplier.few_rows;
  return {.rows = rows,
          .panel_tokens = panel_tokens,
          .panel_stride = ceil_div(plan.shape.k, path.step) * path.step_words * panel_tokens,
          .path = &path};
}

void pack_activations(const cpu::Call& call, const RowReader& a, int64_t k,
                      std::span<const PackedActivations> parts) {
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
        pack_piece(a, part, unit / pieces, nth_part(unit % pieces, piece, k));
      }
      turn = (turn + split.units) % workers;
    }
  });
}

}  // namespace tilewright::mx
