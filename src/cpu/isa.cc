// Names the instruction sets, and finds those that both this build and this CPU support.
#include "cpu/isa.h"

#include <array>
#include <string>

#include "core/text.h"
#include "tilewright/error.h"

namespace tilewright::cpu {
namespace {

#define TILEWRIGHT_NAME(name) std::string_view(#name),
constexpr std::array names{TILEWRIGHT_FOR_EACH_ISA(TILEWRIGHT_NAME)};
#undef TILEWRIGHT_NAME

bool is_usable(std::size_t index, IsSupported supported) {
  const auto isa = static_cast<Isa>(index);
  return is_built(isa) && supported(isa);
}

}  // namespace

std::string_view name_of(Isa isa) { return names.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> supported;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (is_usable(i, is_supported)) supported.push_back(static_cast<Isa>(i));
  }
  return supported;
}

Isa widest_supported_isa(IsSupported supported) {
  std::size_t index = names.size() - 1;
  while (index > 0 && !is_usable(index, supported)) --index;
  return static_cast<Isa>(index);
}

Isa supported_isa_named(std::string_view name, std::string_view source, IsSupported supported) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] != name || !supported(static_cast<Isa>(i))) continue;
    if (is_built(static_cast<Isa>(i))) return static_cast<Isa>(i);
    throw ValueError(text(source, " names ", name, ", which this build left out (`make demo` or ",
                          "TILEWRIGHT_THIS_CPU); `pip install .` builds every instruction set"));
  }
  std::string choices;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (is_usable(i, supported)) choices += text(choices.empty() ? "" : ", ", names[i]);
  }
  throw ValueError(text(source, " must name an instruction set that this CPU has (", choices,
                        "), got '", name, "'"));
}

}  // namespace tilewright::cpu
