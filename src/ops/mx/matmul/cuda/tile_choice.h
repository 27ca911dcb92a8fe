// A matrix kernel's tier, tile and split-K, for every product's plan.
#pragma once

#include <variant>

#include "ops/mx/matmul/cuda/hopper/hopper_plan.h"
#include "ops/mx/matmul/cuda/portable_plan.h"

namespace tilewright::mx::on_cuda {

/// One tier's choice. The members answer what a plan needs to know in any tier.
class TileChoice {
 public:
  explicit TileChoice(const PortableChoice& choice = {}) : choice_(choice) {}
  explicit TileChoice(const HopperChoice& choice) : choice_(choice) {}

  /// Each returns null unless the choice is in its tier.
  const PortableChoice* portable() const { return std::get_if<PortableChoice>(&choice_); }
  const HopperChoice* hopper() const { return std::get_if<HopperChoice>(&choice_); }

  int tokens() const {
    return std::visit([](const auto& tier) { return tier.shape().tokens; }, choice_);
  }
  int rows() const {
    return std::visit([](const auto& tier) { return tier.shape().rows(); }, choice_);
  }
  int split_k() const {
    return std::visit([](const auto& tier) { return tier.split_k; }, choice_);
  }
  int parts() const {
    return std::visit([](const auto& tier) { return tier.parts(); }, choice_);
  }
  int64_t stages(int64_t k) const {
    return std::visit([&](const auto& tier) { return tier.stages(k); }, choice_);
  }
  cuda::Launch launch(int64_t tiles) const {
    return std::visit([&](const auto& tier) { return tier.launch(tiles); }, choice_);
  }

 private:
  std::variant<PortableChoice, HopperChoice> choice_;
};

}  // namespace tilewright::mx::on_cuda
