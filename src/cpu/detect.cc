// Alone in its file so that the tests can link one that admits emulated instruction sets.
#include "cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace tilewright::cpu {

#ifdef __x86_64__

namespace {

// Clang 14's __builtin_cpu_supports does not know this one.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

bool is_supported(Isa isa) {
  __builtin_cpu_init();  // a static initialiser may call before the runtime's has run
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  switch (isa) {
    case Isa::baseline: return true;
    case Isa::avx2: return avx2;
    case Isa::avx512: return avx512;
    case Isa::avx512_bf16:
      return avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  }
  return false;
}

#else

bool is_supported(Isa isa) { return isa == Isa::neon; }

#endif

}  // namespace tilewright::cpu
