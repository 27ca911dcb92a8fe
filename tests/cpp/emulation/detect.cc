// Replaces src/cpu/detect.cc: the emulated sets run anywhere, and the others are tested natively.
#include "cpu/machine.h"

bool tilewright::cpu::is_supported(Isa isa) { return isa != Isa::avx2; }

// As on the cores that have each set: AMD's for avx512_bf16, and Intel's for amx.
tilewright::cpu::Core tilewright::cpu::core_running(Isa isa) {
  return isa == Isa::avx512_bf16 ? Core::amd_to_zen4 : Core::intel;
}
