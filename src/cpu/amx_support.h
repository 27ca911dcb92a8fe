// Whether this process may use AMX. The decision is apart from the evidence, so that tests can try
// it on CPUs and kernels that they do not run on.
#pragma once

#include <cstdint>

namespace tilewright::cpu {

/// What the CPU says about its tiles.
struct AmxReport {
  std::uint32_t features = 0;     ///< EDX of CPUID's leaf 7.
  std::uint64_t saved_state = 0;  ///< XCR0: the registers that the operating system saves.
};

/// Calls `ask_for_tiles` last, and only if nothing else stands in the way.
bool can_use_amx(const AmxReport& report, bool (*ask_for_tiles)());

#ifdef __x86_64__
/// For a CPU with AVX-512, which has the instructions that this needs.
AmxReport read_amx_report();

/// Linux grants the tile registers to a whole process, for good. It refuses before version 5.16,
/// and if a thread's alternate signal stack is too small to hold them.
bool ask_linux_for_tiles();
#endif

}  // namespace tilewright::cpu
