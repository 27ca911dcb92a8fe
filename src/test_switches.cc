// The state behind the switches that only tests use.
#include "test_switches.h"

#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"

namespace tilewright::test_switches {

cpu::Machine& machine() {
  cpu::machine();  // Detection must come first, or it would undo the change.
  return cpu::detected_machine;
}

void use_isa(cpu::Isa isa) {
  machine().isa = isa;
  machine().tuning = cpu::tuning_for(cpu::core_running(isa));
}

bool short_rounds = false;
std::optional<cuda::Tier> cuda_tier;
std::optional<mx::on_cuda::ForcedTile> forced_tile;

}  // namespace tilewright::test_switches
