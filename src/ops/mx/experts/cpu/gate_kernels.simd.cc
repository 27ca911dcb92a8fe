// Computes the experts' gated activation and its derivative on vectors.
#include "ops/mx/experts/cpu/gate_kernels.h"

#include "cpu/simd/exponential.h"
#include "ops/mx/experts/gate.h"

namespace tilewright::mx::on_cpu {
namespace {

using namespace simd;

template <class Count>
TILEWRIGHT_INLINE Gated<Pack> gate_pack(const GatedActivation& activation, const float* gate,
                                        const float* up, Count count) {
  const Pack gates = load<Order::natural>(gate, count);
  const Pack ups = load<Order::natural>(up, count);
  const auto exp = [](F32 power) { return exponential(power); };
  const auto low = apply_gate(activation, gates.low, ups.low, exp);
  const auto high = apply_gate(activation, gates.high, ups.high, exp);
  return {{low.hidden, high.hidden}, {low.by_gate, high.by_gate}, {low.by_up, high.by_up}};
}

[[gnu::flatten]] void activate(const GatedActivation& activation, const float* gate,
                               const float* up, float* hidden, int64_t length) {
  for_each_pack({0, length}, [&](int64_t at, auto count) {
    store<Order::natural>(hidden + at, gate_pack(activation, gate + at, up + at, count).hidden,
                          count);
  });
}

[[gnu::flatten]] void differentiate(const GatedActivation& activation, float* gate, float* up,
                                    float* back, int64_t length) {
  for_each_pack({0, length}, [&](int64_t at, auto count) {
    const Gated<Pack> gated = gate_pack(activation, gate + at, up + at, count);
    const Pack incoming = load<Order::natural>(back + at, count);
    store<Order::natural>(gate + at, incoming * gated.by_gate, count);
    store<Order::natural>(up + at, incoming * gated.by_up, count);
    store<Order::natural>(back + at, incoming * gated.hidden, count);
  });
}

constexpr GateKernels gate_kernels{.activate = activate, .differentiate = differentiate};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::gate_kernels);
