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

}  // namespace

std::string_view name_of(Isa isa) { return names.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> supported;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (is_supported(static_cast<Isa>(i))) supported.push_back(static_cast<Isa>(i));
  }
  return supported;
}

Isa supported_isa_named(std::string_view name, std::string_view source) {
  std::string choices;
  for (const Isa isa : supported_isas()) {
    if (name_of(isa) == name) return isa;
    choices += text(choices.empty() ? "" : ", ", name_of(isa));
  }
  throw ValueError(text(source, " must name an instruction set that this CPU has (", choices,
                        "), got '", name, "'"));
}

}  // namespace tilewright::cpu
