// One tile of a product, from packed activations to rows that are ready to finish.
#pragma once

#include <functional>

#include "ops/mx/matmul/cpu/packed_activations.h"

namespace tilewright::mx::on_cpu {

/// What a product multiplies its activations with, and how.
struct Operands {
  Direction direction;
  const Matrices& b;
  int terms;  ///< Of the activations. An engine may round them to so many.
  Precision precision = Precision::exact;

  /// In a forward product, more matrices like `b`. Each tile then has the same columns of both
  /// results, as a gated activation needs them.
  const Matrices* paired = nullptr;

  /// A backward product sums over the rows of `b`, so tensor scales that differ between those
  /// cannot wait for the sums, and multiply the activations instead.
  bool scales_activations = false;

  int64_t count() const { return paired != nullptr ? 2 : 1; }
};

/// Takes some columns of a row of the round, with a `RowSums` for each matrix. It may overwrite
/// the sums, and is called from several threads.
using RowSink = std::function<void(int64_t row, Range cols, std::span<const RowSums> sums)>;

class TileWorker {
 public:
  static int64_t floats_for(const MatmulPlan& plan);

  /// `memory` has room for `floats_for(plan)`.
  TileWorker(const cpu::Call& call, const Operands& operands, const PackedBand& a,
             const MatmulPlan& plan, Tile tile, float* memory);

  void run(const RowSink& sink) const;

 private:
  /// Where each buffer starts in a worker's memory, in floats.
  struct Layout {
    explicit Layout(const MatmulPlan& plan);

    int64_t leading_sums;
    int64_t rows;
    int64_t columns;
    int64_t decoded;
    int64_t end;
  };

  void multiply(float* sums, int used_terms) const;
  void restore_infinities() const;
  const float* factors(const Matrices& b, float* memory) const;
  void hand_over(const RowSink& sink) const;

  const cpu::Call& call_;
  const Operands& operands_;
  const PackedBand& a_;
  const MatmulPlan& plan_;
  Range rows_;
  Range cols_;  ///< Of each matrix's result.
  float* sums_;
  Layout layout_;
};

}  // namespace tilewright::mx::on_cpu
