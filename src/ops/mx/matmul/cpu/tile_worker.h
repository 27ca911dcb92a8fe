// Computes one tile of a product, from packed activations to rows that are ready to finish.
#pragma once

#include <functional>

#include "ops/mx/matmul/cpu/packed_activations.h"

namespace tilewright::mx::on_cpu {

/// What a product multiplies its activations with, and how.
struct Operands {
  Direction direction;
  const Matrices& b;
  int terms;  ///< How many terms make an activation. An engine may round activations to that many.
  Precision precision = Precision::exact;

  /// In a forward product, a second set of matrices shaped like `b`, such as an expert's up beside
  /// its gate. Each tile then computes the same columns of both results, which a gated activation
  /// needs together.
  const Matrices* paired = nullptr;

  /// Whether the tensor scales multiply the activations instead of the sums. A backward product
  /// sums over the rows of `b`, so it needs this if their scales differ.
  bool scales_activations = false;

  /// The activations of all the rounds, if an engine may read them where they are.
  std::optional<PairRows> activations = std::nullopt;

  int64_t count() const { return paired != nullptr ? 2 : 1; }
};

/// Receives some columns of one row of the round, with a `RowSums` for each matrix. It may
/// overwrite the sums, and is called from several threads at once.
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

    int64_t leading_sums;  ///< The sums of the first terms alone, for `restore_infinities`.
    int64_t rows;          ///< A batch of sums that have been transposed back into rows.
    int64_t columns;       ///< The tensor scales and biases of the tile's columns.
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
  Range cols_;  ///< The tile's columns within each matrix's result.
  float* sums_;
  Layout layout_;
};

}  // namespace tilewright::mx::on_cpu
