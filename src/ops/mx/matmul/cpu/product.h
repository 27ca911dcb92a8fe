// Carries out a product of any kind on the CPU, a round at a time.
#pragma once

#include "ops/mx/matmul/cpu/tile_worker.h"

namespace tilewright::mx::on_cpu {

/// For a backward product of the first `rows` of `grad`.
Operands backward_operands(const cpu::Call& call, const Matrices& b, const RowReader& grad,
                           int64_t rows);

/// It chooses its engines, makes its plans and takes all its memory when it is made. In `run`, the
/// rows of what is read and written count from the first of the round.
class Product {
 public:
  Product(cpu::Call& call, std::span<const Round> rounds, const Operands& operands);

  void run(std::size_t round, const RowReader& a, const RowSink& sink) const;

  /// For a product with one matrix.
  void run(std::size_t round, const RowReader& a, const RowWriter& out) const;

 private:
  struct PlannedRound {
    std::vector<PackedBand> bands;
    RoundPlan plan;
  };

  PlannedRound plan_round(const Round& round) const;

  const cpu::Call& call_;
  Operands operands_;
  std::vector<PlannedRound> rounds_;
  cpu::WorkerBuffers<float> memory_{};
};

}  // namespace tilewright::mx::on_cpu
