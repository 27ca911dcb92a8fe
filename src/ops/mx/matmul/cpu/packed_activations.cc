// Packs a round's activations into panels, a piece at a time, on all workers.
#include "ops/mx/matmul/cpu/packed_activations.h"

#include <array>
#include <functional>

namespace tilewright::mx::on_cpu {
namespace {

/// The depth that is packed at a time. It is a multiple of every engine's step, and small enough
/// that the piece stays in the L1 cache until it is transposed.
constexpr int64_t piece = 256;

/// The largest piece of a panel: 32 rows of float32, or 16 rows of three bfloat16 terms.
constexpr int64_t max_piece_words = 32 * piece;

void pack_piece(const cpu::Call& call, const RowReader& a, const Matrices* scaled_by,
                const PackedBand& to, int64_t panel, Range cols) {
  const Geometry& geometry = to.engine.geometry;
  const int64_t steps = ceil_div(cols.size(), geometry.step);
  const int64_t words = steps * geometry.step_words;
  const Range rows = nth_part(panel, geometry.panel_rows, to.band.rows.size());
  Word* target = to.words + to.offset_of(rows.begin, cols.begin);

  alignas(Scratch::alignment) std::array<float, piece> values;
  alignas(Scratch::alignment) std::array<float, piece> scales;
  alignas(Scratch::alignment) std::array<Word, max_piece_words> by_row;
  std::fill(values.begin() + cols.size(), values.begin() + (steps * geometry.step), 0.0F);
  if (scaled_by != nullptr) scaled_by->tensor_scales(to.band.group, cols, scales.data());
  Word* next = geometry.panel_rows == 1 ? target : by_row.data();
  for (int64_t row = rows.begin; row < rows.end; ++row, next += words) {
    a.read(to.band.rows.begin + row, cols, values.data());
    if (scaled_by != nullptr) {
      std::transform(values.begin(), values.begin() + cols.size(), scales.begin(), values.begin(),
                     std::multiplies());
    }
    to.engine.pack(values.data(), steps, next);
  }
  if (geometry.panel_rows == 1) return;
  std::fill_n(next, (geometry.panel_rows - rows.size()) * words, 0);
  call.kernels<RowKernels>().transpose(
      {by_row.data(), words, geometry.panel_rows, words, target, geometry.panel_rows});
}

}  // namespace

void pack_activations(const cpu::Call& call, const RowReader& a, const Matrices* scaled_by,
                      std::span<const PackedBand> bands) {
  int64_t units = 0;
  int64_t words = 0;
  for (const PackedBand& band : bands) {
    units += band.panels() * ceil_div(band.depth, piece);
    words += band.size();
  }
  const int64_t workers = std::min(units, call.hardware(4 * words * bytes_of<Word>).workers);
  cpu::parallel_for(workers, [&](int64_t worker) {
    // Each band starts with the worker after the last one used, so that many small bands do not all
    // fall to the first worker.
    int64_t turn = worker;
    for (const PackedBand& band : bands) {
      const int64_t pieces = ceil_div(band.depth, piece);
      const Split split(band.panels() * pieces, workers);
      const Range share = turn < split.workers ? split.share(turn) : Range{};
      for (int64_t unit = share.begin; unit < share.end; ++unit) {
        pack_piece(call, a, scaled_by, band, unit / pieces,
                   nth_part(unit % pieces, piece, band.depth));
      }
      turn = (turn + split.units) % workers;
    }
  });
}

}  // namespace tilewright::mx::on_cpu
