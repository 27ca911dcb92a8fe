// Every switch that only tests use. They let small tensors reach the paths of large ones, and one
// machine run the kernels of others. Change them only while no operator runs.
//
// src/python/test_switches.cc offers them to the Python tests.
#pragma once

#include <optional>

#include "cpu/machine.h"
#include "cuda/plan.h"

namespace tilewright::mx::on_cuda {
struct ForcedTile;
}

namespace tilewright::test_switches {

/// What `cpu::machine` returns, to be changed: its thresholds, its cache and its tuning.
cpu::Machine& machine();

/// Chooses an instruction set that this CPU supports, with the tuning of the core that runs it.
void use_isa(cpu::Isa isa);

/// Gives the MX products their shortest rounds, so that a few hundred rows take several.
extern bool short_rounds;

/// If set, it takes the place of TILEWRIGHT_CUDA_TIER.
extern std::optional<cuda::Tier> cuda_tier;

/// If set, the GPU's matrix products take this tile, whatever their plans would choose.
extern std::optional<mx::on_cuda::ForcedTile> forced_tile;

}  // namespace tilewright::test_switches
