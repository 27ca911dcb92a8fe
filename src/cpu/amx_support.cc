// Asks the CPU and Linux whether AMX's tile registers are available.
#include "cpu/amx_support.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tilewright::cpu {
namespace {

constexpr std::uint32_t amx_bf16 = 1U << 22;
constexpr std::uint32_t amx_tile = 1U << 24;

// The bits of XCR0 that stand for the tiles' configuration and for their data.
constexpr int tile_configuration_state = 17;
constexpr int tile_data_state = 18;

}  // namespace

bool can_use_amx(const AmxReport& report, bool (*ask_for_tiles)()) {
  constexpr std::uint32_t features = amx_tile | amx_bf16;
  constexpr std::uint64_t state = (1U << tile_configuration_state) | (1U << tile_data_state);
  return (report.features & features) == features && (report.saved_state & state) == state &&
         ask_for_tiles();
}

#ifdef __x86_64__

AmxReport read_amx_report() {
  AmxReport report;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &report.features);
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  report.saved_state = (std::uint64_t{high} << 32) | low;
  return report;
}

bool ask_linux_for_tiles() {
  constexpr long request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  return syscall(SYS_arch_prctl, request_permission, long{tile_data_state}) == 0;
}

#endif

}  // namespace tilewright::cpu
