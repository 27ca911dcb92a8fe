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
  // Arm kernels report nothing, and some hypervisors report a cache that many cores share.
  return reported > 0 ? std::clamp<int64_t>(reported, 256 << 10, 2 << 20) : 512 << 10;
}

bool is_zen5_or_later() noexcept {
#ifdef __x86_64__
  __builtin_cpu_init();
  // GCC 12 has no name for it, but it is the first of AMD's cores with this extension.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
  return false;
#endif
}

}  // namespace

const bool prefetches_make_streams = !is_zen5_or_later();

Machine& machine() {
  static Machine detected = [] {
    const Isa isa = chosen_isa();
    return Machine{.isa = isa,
                   .fast_bfloat16_dot = has_fast_bfloat16_dot(isa),
                   .fast_memory = l2_cache_bytes()};
  }();
  return detected;
}

}  // namespace tilewright::cpu
