// Replaces src/cpu/detect.cc: the emulated sets run anywhere, and the others are tested natively.
#include "cpu/isa.h"

bool tilewright::cpu::is_supported(Isa isa) { return isa != Isa::avx2; }

// As on the cores that have each set: AMD's for avx512_bf16, and Intel's for amx.
bool tilewright::cpu::has_fast_bfloat16_dot(Isa isa) { return isa == Isa::avx512_bf16; }
