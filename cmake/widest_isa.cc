// Prints the instruction set that the library would choose on this CPU, for TILEWRIGHT_THIS_CPU.
#include <cstdio>

#include "cpu/isa.h"

int main() {
  const char* widest = "";
#define TILEWRIGHT_TRY(name) \
  if (tilewright::cpu::is_supported(tilewright::cpu::Isa::name)) widest = #name;
  TILEWRIGHT_FOR_EACH_ISA(TILEWRIGHT_TRY)
  return std::fputs(widest, stdout) < 0 ? 1 : 0;
}
