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

/// Whether this CPU and its operating system run `isa`.
bool is_supported(Isa isa);

/// Narrowest first.
std::vector<Isa> supported_isas();

/// Throws, naming `source` as where the name came from, unless this CPU runs that set.
Isa supported_isa_named(std::string_view name, std::string_view source);

/// A table of kernels. Its `.simd.cc` file, compiled once for each set, defines this.
template <class Kernels, Isa isa>
const Kernels& kernels_for();

template <class Kernels>
const Kernels& kernels_for(Isa isa) {
#define TILEWRIGHT_CASE(name) \
  case Isa::name: return kernels_for<Kernels, Isa::name>();
  switch (isa) { TILEWRIGHT_FOR_EACH_ISA(TILEWRIGHT_CASE) }
#undef TILEWRIGHT_CASE
  __builtin_unreachable();
}

}  // namespace tilewright::cpu
