// The activations of a product, converted once into the form that its engine multiplies.
#pragma once

#include <span>

#include "ops/mx/matmul/cpu/engine.h"
#include "ops/mx/matmul/cpu/matrices.h"
#include "ops/mx/matmul/round_plan.h"

namespace tilewright::mx::on_cpu {

/// One band's activations, laid out as [panel][word][row]. Zeros pad the depth to whole steps, and
/// the rows to whole panels.
struct PackedBand {
  Engine engine;
  Band band;
  int64_t depth;
  Word* words = nullptr;

  /// The band's own rows, if they are what packing would make. Nothing is packed then.
  std::optional<PairRows> as_given = std::nullopt;

  /// The panels to pack.
  int64_t panels() const {
    return as_given ? 0 : ceil_div(band.rows.size(), engine.geometry.panel_rows);
  }

  /// The spare cache line keeps the rows that an engine reads together in different cache sets.
  int64_t panel_stride() const {
    if (as_given) return as_given->stride;
    return (engine.geometry.words_for(depth) * engine.geometry.panel_rows) + 16;
  }

  /// The words to allocate. An engine may read a whole granule of rows, though it uses only the
  /// sums of real ones.
  int64_t size() const {
    if (as_given) return 0;
    return round_up(band.rows.size(), engine.geometry.row_granule) / engine.geometry.panel_rows *
           panel_stride();
  }

  /// `row` must be the start of a panel, and `k` the start of a step.
  int64_t offset_of(int64_t row, int64_t k) const {
    const Geometry& geometry = engine.geometry;
    return (row / geometry.panel_rows * panel_stride()) +
           (geometry.words_for(k) * geometry.panel_rows);
  }

  const Word* at(int64_t row, int64_t k) const {
    return (as_given ? as_given->first : words) + offset_of(row, k);
  }
};

/// Packs the rows of `a` into `bands`. With `scaled_by`, column n of `a` is first multiplied by the
/// tensor scale of row n of those matrices.
void pack_activations(const cpu::Call& call, const RowReader& a, const Matrices* scaled_by,
                      std::span<const PackedBand> bands);

}  // namespace tilewright::mx::on_cpu
