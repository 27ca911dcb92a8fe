// One tile of a product, forward or backward, for plain products and for grouped ones.
#pragma once

#include "ops/mx/matmul/cpu/activations.h"

namespace tilewright::mx {

/// With room for a tile's whole depth, whatever the cache, since that decides how sums are grouped.
inline Hardware product_hardware(const cpu::Call& call, int64_t bytes) {
  Hardware hardware = call.hardware(bytes);
  hardware.fast_memory = std::max(hardware.fast_memory, MatmulPlan::room_for_any_depth);
  return hardware;
}

/// `rows` of `b` must lie one stride apart.
Weights weights_of(const PackedRows& b, Range rows, int64_t k);

/// Adds to sums[weight row][token], over all of K.
void add_product(const MatmulPlan& plan, const Multiplier& multiplier, const PackedActivations& a,
                 Range tokens, const Weights& weights, float* sums, int64_t sums_stride);

/// A tile of the activations' gradient, which starts as zero.
class GradientTile {
 public:
  /// `memory` has room for the floats of a tile of `plan`.
  GradientTile(const cpu::Call& call, const BackwardPlan& plan, Tile tile, float* memory);

  /// Adds `grad` times the matrix that starts at `first_row` of `b`.
  void add(const RowReader& grad, const PackedRows& b, int64_t first_row);

  void store(const RowWriter& out) const;

 private:
  const cpu::Call& call_;
  const BackwardPlan& plan_;
  Tile tile_;
  float* weights_;
  float* sums_;
  float* grads_;
};

}  // namespace tilewright::mx
