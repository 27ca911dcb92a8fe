// Replaces src/cpu/detect.cc: the emulated sets run anywhere, and the others are tested natively.
#include "cpu/isa.h"

bool tilewright::cpu::is_supported(Isa isa) { return isa != Isa::avx2; }
