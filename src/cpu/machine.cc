// Detects the machine once, and holds the table of tuning rules for each kind of core.
#include "cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace tilewright::cpu {
namespace {

Isa chosen_isa() {
  const char* forced = std::getenv("TILEWRIGHT_ISA");
  if (forced == nullptr || *forced == '\0') return widest_supported_isa();
  return supported_isa_named(forced, "TILEWRIGHT_ISA");
}

int64_t l2_cache_bytes() {
  int64_t reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  // Linux on Arm reports no size, and some hypervisors report a cache that many cores share.
  return reported > 0 ? std::clamp<int64_t>(reported, 256 << 10, 2 << 20) : 512 << 10;
}

}  // namespace

// On a core where half-streamed lines do not stall reads, avoiding such lines costs a fifth of the
// speed, as measured on Zen 3. We still avoid them on cores that have not been measured, since a
// stall would cost far more.
Tuning tuning_for(Core core) {
  // clang-format off
  switch (core) {
    //                                 bfloat16 dot  pages in turn  half-streamed lines stall
    case Core::amd_to_zen4:   return {true,         true,          false};
    case Core::amd_from_zen5: return {true,         false,         true};
    case Core::intel:
    case Core::other:         return {false,        true,          true};
  }
  // clang-format on
  __builtin_unreachable();
}

constinit Machine detected_machine;

const Machine& machine() {
  static const Machine& detected = []() -> const Machine& {
    const Isa isa = chosen_isa();
    return detected_machine = {isa, tuning_for(core_running(isa)), l2_cache_bytes()};
  }();
  return detected;
}

}  // namespace tilewright::cpu
