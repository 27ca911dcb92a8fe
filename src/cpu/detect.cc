// Detects the CPU's instruction sets and its kind of core. Nothing else is in this file, so that
// the tests can replace it with a version that admits emulated instruction sets.
#include "cpu/amx_support.h"
#include "cpu/machine.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace tilewright::cpu {

#ifdef __x86_64__

namespace {

// Clang 14's __builtin_cpu_supports does not know F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// Asks Linux at most once: on the first use of an operator, or when the supported sets are listed.
/// Operators do not ask if TILEWRIGHT_ISA names another set.
bool has_amx() {
  static const bool usable = can_use_amx(read_amx_report(), ask_linux_for_tiles);
  return usable;
}

}  // namespace

bool is_supported(Isa isa) {
  // A static initialiser may get here before the compiler's runtime has initialised itself.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_bf16 =
      avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  switch (isa) {
    case Isa::baseline: return true;
    case Isa::avx2: return avx2;
    case Isa::avx512: return avx512;
    case Isa::avx512_bf16: return avx512_bf16;
    case Isa::amx: return avx512_bf16 && has_amx();
  }
  return false;
}

Core core_running(Isa /*isa*/) {
  __builtin_cpu_init();
  if (__builtin_cpu_is("intel")) return Core::intel;
  if (!__builtin_cpu_is("amd")) return Core::other;
  // GCC 12 has no name for Zen 5, but Zen 5 is the first of AMD's cores with VP2INTERSECT.
  return __builtin_cpu_supports("avx512vp2intersect") ? Core::amd_from_zen5 : Core::amd_to_zen4;
}

#else

bool is_supported(Isa isa) { return isa == Isa::neon; }

Core core_running(Isa /*isa*/) { return Core::other; }

#endif

}  // namespace tilewright::cpu
