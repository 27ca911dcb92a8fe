// Decides whether this process may use AMX. The decision is separate from the queries that feed it,
// so that tests can try it with the answers of other CPUs and Linux versions.
#pragma once

#include <cstdint>

namespace tilewright::cpu {

/// What the CPU says about its tiles.
struct AmxReport {
  std::uint32_t features = 0;     ///< EDX of CPUID's leaf 7.
  std::uint64_t saved_state = 0;  ///< XCR0: the registers that the operating system saves.
};

/// Calls `ask_for_tiles` only if the report allows AMX, because a granted request cannot be undone.
bool can_use_amx(const AmxReport& report, bool (*ask_for_tiles)());

#ifdef __x86_64__
/// Call this only on a CPU with AVX-512, which is sure to have the xgetbv instruction.
AmxReport read_amx_report();

/// Asks Linux for the tile registers, which it grants to the whole process for good. Linux refuses
/// before version 5.16, and if a thread's alternate signal stack is too small to hold them. `amx`
/// is then unsupported, and the default is `avx512_bf16`.
bool ask_linux_for_tiles();
#endif

}  // namespace tilewright::cpu
