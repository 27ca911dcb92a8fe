// The specification of mx_experts and its backward pass.
#include "ops/mx/experts/experts.h"
#include "ops/mx/experts/gate.h"
#include "ops/mx/matmul/reference_matrices.h"

namespace tilewright::mx {
namespace {

/// The error that a kernel may make, as a fraction of a sum's magnitude.
constexpr double float_error = 0x1p-22;

Sum times(const Sum& a, const Sum& b) {
  return {a.value * b.value, (a.magnitude * std::abs(b.value)) + (std::abs(a.value) * b.magnitude)};
}

/// Widens the magnitude of `sum`, so that its tolerance also covers a rounding to `dtype`.
Sum roundable(Sum sum, DType dtype) {
  if (dtype == DType::bfloat16) sum.magnitude += std::abs(sum.value) * 0x1p-8 / float_error;
  if (dtype == DType::float16) {
    sum.magnitude += std::max(std::abs(sum.value) * 0x1p-11, 0x1p-25) / float_error;
  }
  return sum;
}

/// Applies the activation. The results' magnitudes cover every change that errors in `gate` and
/// `up` can cause, even if such an error carries a value across a clamping limit.
Gated<Sum> activate(const GatedActivation& activation, const Sum& gate, const Sum& up) {
  const auto at = [&](double gate_side, double up_side) {
    return apply_gate(activation, gate.value + (gate_side * float_error * gate.magnitude),
                      up.value + (up_side * float_error * up.magnitude),
                      [](double power) { return std::exp(power); });
  };
  const auto with_error = [&](double Gated<double>::* part) {
    const double value = at(0, 0).*part;
    double change = 0;
    for (const double gate_side : {-1, 1}) {
      for (const double up_side : {-1, 1}) {
        change = std::max(change, std::abs(at(gate_side, up_side).*part - value));
      }
    }
    return Sum{value, (4 * std::abs(value)) + (change / float_error)};
  };
  return {with_error(&Gated<double>::hidden), with_error(&Gated<double>::by_gate),
          with_error(&Gated<double>::by_up)};
}

struct Block {
  ExpertsInputs inputs;
  ExpertsShape shape = experts_shape(experts_name, inputs);
  ReferenceMatrices gate{inputs.experts.gate, inputs.experts.gate_bias};
  ReferenceMatrices up{inputs.experts.up, inputs.experts.up_bias};
  ReferenceMatrices down{inputs.experts.down, inputs.experts.down_bias};
  Array<double> weight = to_doubles(inputs.weight);

  /// Calls `body(token, position of the slot, e, activations)` for each slot whose expert is held.
  template <class Body>
  void for_each_slot(Body body) const {
    const Array<double> x = to_doubles(inputs.x);
    const Array<double> index = to_doubles(inputs.index);
    for (int64_t slot = 0; slot < index.size(); ++slot) {
      const int64_t token = slot / shape.slots;
      const int64_t e = std::llround(index[slot]) - shape.held.begin;
      if (e < 0 || e >= shape.held.size()) continue;
      const Array<Sum> gates = gate.forward(e, row_of(x, token, shape.width));
      const Array<Sum> ups = up.forward(e, row_of(x, token, shape.width));
      Array<Gated<Sum>> gated(shape.inner);
      for (int64_t i = 0; i < shape.inner; ++i) {
        gated[i] = activate(inputs.experts.activation, gates[i], ups[i]);
        gated[i].hidden = roundable(gated[i].hidden, inputs.x.dtype);
      }
      body(token, slot, e, gated);
    }
  }
};

}  // namespace

Array<Sum> experts_reference(const ExpertsInputs& inputs) {
  const Block block{inputs};
  Array<Sum> out(element_count(inputs.x));
  block.for_each_slot([&](int64_t token, int64_t slot, int64_t e, const Array<Gated<Sum>>& gated) {
    Array<Sum> hidden(gated.size());
    for (int64_t i = 0; i < gated.size(); ++i) hidden[i] = gated[i].hidden;
    add_to_row(out, token, block.down.forward(e, hidden), block.weight[slot]);
  });
  return out;
}

ReferenceExpertGradients experts_backward_reference(const TensorView& grad_view,
                                                    const ExpertsInputs& inputs) {
  const Block block{inputs};
  const Array<double> grad = to_doubles(grad_view);
  const DType dtype = inputs.x.dtype;
  ReferenceExpertGradients out{Array<Sum>(grad.size()), Array<Sum>(block.weight.size())};
  block.for_each_slot([&](int64_t token, int64_t slot, int64_t e, const Array<Gated<Sum>>& gated) {
    const Array<Sum> incoming = row_of(grad, token, block.shape.width);
    const Array<Sum> back = block.down.backward(e, incoming);
    Array<Sum> gates(gated.size());
    Array<Sum> ups(gated.size());
    for (int64_t i = 0; i < gated.size(); ++i) {
      ReferenceMatrices::add(out.weight[slot], times(back[i], gated[i].hidden));
      gates[i] = roundable(times(back[i], gated[i].by_gate), dtype);
      ups[i] = roundable(times(back[i], gated[i].by_up), dtype);
    }
    for (int64_t h = 0; h < incoming.size(); ++h) {
      ReferenceMatrices::add(out.weight[slot], incoming[h].times(block.down.bias(e, h)));
    }
    add_to_row(out.x, token, block.gate.backward(e, gates), block.weight[slot]);
    add_to_row(out.x, token, block.up.backward(e, ups), block.weight[slot]);
  });
  return out;
}

}  // namespace tilewright::mx
