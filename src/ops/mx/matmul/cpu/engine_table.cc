// The CPU's matrix engines, fastest first. A product gets the first engine that applies to it.
#include <array>
#include <stdexcept>

#include "ops/mx/matmul/cpu/engine.h"

namespace tilewright::mx::on_cpu {

struct AmxEngine;
struct ByteEngine;
struct BFloat16Engine;
struct Float32Engine;

namespace {

template <class Name>
std::optional<Engine> on_vectors(const ProductKind& kind, const cpu::Machine& machine) {
  const auto make = cpu::kernels_for<Offer<Name>>(machine.isa).make;
  return make != nullptr ? make(kind, machine) : std::nullopt;
}

template <class Name>
std::optional<Engine> on_tiles(const ProductKind& kind, const cpu::Machine& machine) {
  const auto* offer = cpu::amx_kernels<Offer<Name>>(machine.isa);
  return offer != nullptr ? offer->make(kind, machine) : std::nullopt;
}

constexpr std::array offers{
    on_tiles<AmxEngine>,
    on_vectors<ByteEngine>,
    on_vectors<BFloat16Engine>,
    on_vectors<Float32Engine>,
};

}  // namespace

Engine choose_engine(const ProductKind& kind, const cpu::Machine& machine) {
  for (const auto offer : offers) {
    if (const std::optional<Engine> engine = offer(kind, machine)) return *engine;
  }
  throw std::logic_error("the float32 engine must take every product");
}

}  // namespace tilewright::mx::on_cpu
