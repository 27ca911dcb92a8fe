// Grouped products, a wave at a time. Each takes all its memory when it is made. In `run`, the rows
// of what is read and written count from the first of the wave.
#pragma once

#include "ops/mx/matmul/cpu/tiles.h"
#include "ops/mx/matmul/grouped_plan.h"

namespace tilewright::mx {

/// A matrix [N, K] for each group, and perhaps a bias [N].
struct GroupMatrices {
  GroupMatrices(cpu::Call& call, const MXTensor& tensor,
                const std::optional<TensorView>& biases = std::nullopt);

  Weights weights(int64_t group, Range cols) const {
    return weights_of(rows, {(group * n) + cols.begin, (group * n) + cols.end}, k);
  }

  PackedRows rows;
  int64_t n;
  int64_t k;
  std::optional<TensorView> bias;
};

/// out = a b^T + bias
class WaveProduct {
 public:
  /// With it, `b` is the experts' gate, and the result is their hidden values.
  struct Gating {
    const GroupMatrices& up;
    GatedActivation activation;
  };

  WaveProduct(cpu::Call& call, std::span<const Wave> waves, const GroupMatrices& b,
              bool a_fits_bfloat16, Precision precision,
              const std::optional<Gating>& gating = std::nullopt);

  void run(std::size_t wave, const RowReader& a, const RowWriter& out) const;

 private:
  struct Step {
    WavePlan<MatmulPlan> plan;
    std::vector<PackedActivations> bands;
  };

  /// What a worker needs for one tile.
  struct Work {
    const MatmulPlan& plan;
    const PackedActivations& a;
    int64_t group;
    Tile tile;
    float* sums;
    float* rows;  ///< Room for two rows of the tile.
  };

  void plain_tile(const Work& work, const RowWriter& out) const;
  void gated_tile(const Work& work, const Gating& gating, const RowWriter& out) const;
  const float* bias_of(const GroupMatrices& b, int64_t group, Range cols, float* memory) const;

  const cpu::Call& call_;
  std::span<const Wave> waves_;
  const GroupMatrices& b_;
  std::optional<Gating> gating_;
  const Multiplier& multiplier_;
  std::vector<Step> steps_;
  cpu::WorkerBuffers<float> sums_{};
  cpu::WorkerBuffers<float> rows_{};
};

/// out = the sum of some terms, each grad b
class WaveGradient {
 public:
  struct Term {
    RowReader grad;
    const GroupMatrices& b;
  };

  /// Every term has matrices of the shape of `like`.
  WaveGradient(cpu::Call& call, std::span<const Wave> waves, const GroupMatrices& like);

  void run(std::size_t wave, std::initializer_list<Term> terms, const RowWriter& out) const;

 private:
  const cpu::Call& call_;
  std::span<const Wave> waves_;
  std::vector<WavePlan<BackwardPlan>> plans_;
  cpu::WorkerBuffers<float> tiles_{};
};

}  // namespace tilewright::mx
