// Instruction sets, and the choice of kernels at run time.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cpu/isa_list.h"  // from cmake/instruction_sets.cmake

namespace tilewright::cpu {

#define TILEWRIGHT_ENUMERATOR(name) name,
enum class Isa : std::uint8_t { TILEWRIGHT_FOR_EACH_ISA(TILEWRIGHT_ENUMERATOR) };
#undef TILEWRIGHT_ENUMERATOR

std::string_view name_of(Isa isa);

/// Whether this build has the kernels of `isa`. Only CMake's TILEWRIGHT_THIS_CPU leaves any out.
constexpr bool is_built(Isa isa) {
  bool is_listed = false;
#define TILEWRIGHT_MATCH(name) is_listed = is_listed || isa == Isa::name;
  TILEWRIGHT_FOR_EACH_BUILT_ISA(TILEWRIGHT_MATCH)
#undef TILEWRIGHT_MATCH
  return is_listed;
}

/// Whether this CPU and its operating system run `isa`. For `amx` this asks Linux for the tile
/// registers, which makes the whole process's signal frames larger, so call it only for a set that
/// may be used.
bool is_supported(Isa isa);

/// The sets that both this build and this CPU support, narrowest first.
std::vector<Isa> supported_isas();

/// `is_supported`, or a test's stand-in for it.
using IsSupported = bool (*)(Isa);

Isa widest_supported_isa(IsSupported supported = is_supported);

/// Returns the set called `name`, or throws if it cannot be used here. `source` tells the error
/// where the name came from. Other sets are probed only to list them in that error.
Isa supported_isa_named(std::string_view name, std::string_view source,
                        IsSupported supported = is_supported);

/// The set whose `.simd.cc` kernels `isa` uses. `amx` adds only tile instructions to `avx512_bf16`,
/// so it borrows that set's vector kernels.
constexpr Isa vector_isa(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::amx) return Isa::avx512_bf16;
#endif
  return isa;
}

/// Returns one set's table of kernels. TILEWRIGHT_EXPORT_KERNELS defines this function, in a
/// `.simd.cc` file, which is compiled once for each set, or in an `.amx.cc` file, which is compiled
/// once.
template <class Kernels, Isa isa>
const Kernels& kernels_for();

template <class Kernels>
const Kernels& kernels_for(Isa isa) {
#define TILEWRIGHT_CASE(name) \
  case Isa::name: return kernels_for<Kernels, vector_isa(Isa::name)>();
  switch (isa) {
    TILEWRIGHT_FOR_EACH_BUILT_ISA(TILEWRIGHT_CASE)
    default: __builtin_unreachable();
  }
#undef TILEWRIGHT_CASE
}

/// The table that an `.amx.cc` file exports, or null unless `isa` is `amx`.
template <class Kernels>
const Kernels* amx_kernels([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if constexpr (is_built(Isa::amx)) {
    if (isa == Isa::amx) return &kernels_for<Kernels, Isa::amx>();
  }
#endif
  return nullptr;
}

}  // namespace tilewright::cpu
