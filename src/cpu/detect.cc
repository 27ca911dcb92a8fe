// Alone in its file so that the tests can link one that admits emulated instruction sets.
#include "cpu/amx_support.h"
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

bool has_amx() {
  static const bool usable = can_use_amx(read_amx_report(), ask_linux_for_tiles);
  return usable;
}

}  // namespace

bool is_supported(Isa isa) {
  __builtin_cpu_init();  // a static initialiser may call before the runtime's has run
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

// On Intel's cores a whole matrix product takes 1.7 times as long with it.
bool has_fast_bfloat16_dot(Isa isa) {
  __builtin_cpu_init();
  return vector_isa(isa) == Isa::avx512_bf16 && __builtin_cpu_is("amd");
}

#else

bool is_supported(Isa isa) { return isa == Isa::neon; }

bool has_fast_bfloat16_dot(Isa /*isa*/) { return false; }

#endif

}  // namespace tilewright::cpu
