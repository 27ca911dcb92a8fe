// Carries out a product of any kind on the CPU, a round at a time.
#pragma once

#include "ops/mx/matmul/cpu/tile_worker.h"

namespace tilewright::mx::on_cpu {

/// Describes the backward product of the first `rows` rows of `grad` with `b`.
Operands backward_operands(const cpu::Call& call, const Matrices& b, const RowReader& grad,
                           int64_t rows);

/// The constructor chooses the engines, makes the plans and takes all the memory. `run` then
/// computes one round, and numbers the rows of its input and output from that round's first row.
class Product {
 public:
  Product(cpu::Call& call, std::span<const Round> rounds, const Operands& operands);

  void run(std::size_t round, const RowReader& a, const RowSink& sink) const;

  /// Writes the finished rows to `out`. The product must have no paired matrix.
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
