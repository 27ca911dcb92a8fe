// Computes the logits and gates of mhc_pre on the CPU, with one token in each vector lane.
#include "ops/mhc/pre/cpu/coefficient_kernels.h"

#include "cpu/simd/exponential.h"
#include "ops/mhc/sinkhorn/cpu/token_lanes.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

/// Computes the logits from m. Those of h_pre and h_post go to `gate(mix, first token, logits)`,
/// and those of h_res replace their m.
template <class Gate>
void for_each_gate(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* m,
                   Gate gate) {
  const auto parameter = [](const TensorView& view, int64_t index) {
    return splat(load_vector<float>(static_cast<const float*>(view.data) + index));
  };
  for (int64_t mix = 0; mix < parameters.bias.shape[0]; ++mix) {
    const int64_t kind = min<int64_t>(mix / block.streams, 2);
    for (int64_t first = 0; first < block.tokens; first += lanes) {
      const F32 logits = fma(parameter(parameters.scale, kind), get(m[mix], first),
                             parameter(parameters.bias, mix));
      kind < 2 ? gate(mix, first, logits) : put(m[mix], first, logits);
    }
  }
}

void gates(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* values) {
  const int64_t n = block.streams;
  for_each_gate(block, parameters, values, [&](int64_t mix, int64_t first, F32 logits) {
    const F32 gate = sigmoid(logits);
    put(values[mix], first, mix < n ? gate + block.options.eps : 2 * gate);
  });
}

void gates_backward(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* m,
                    PerToken* grad) {
  const int64_t n = block.streams;
  for_each_gate(block, parameters, m, [&](int64_t mix, int64_t first, F32 logits) {
    const F32 gate = sigmoid(logits);
    const F32 slope = gate * sigmoid(-logits);  // 1 - gate would lose precision near 1
    put(grad[mix], first, get(grad[mix], first) * (mix < n ? slope : 2 * slope));
    put(m[mix], first, gate + block.options.eps);
  });
}

constexpr CoefficientKernels coefficient_kernels{.gates = gates, .gates_backward = gates_backward};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::coefficient_kernels);
