#include "ops/mx/gate.h"
#include "ops/mx/grouped.h"

namespace tilewright::mx {
namespace {

/// The share of a magnitude that a kernel's error may reach.
constexpr double float_error = 0x1p-22;

/// [E, N, K], with a bias [E, N].
class Matrices {
 public:
  explicit Matrices(const MXTensor& tensor, const std::optional<TensorView>& bias = std::nullopt)
      : shape_(logical_shape(tensor)),
        values_(dequantize_reference(tensor)),
        bias_(bias ? to_doubles(*bias) : Array<double>(shape_[0] * shape_[1])) {}

  /// A row of K times the transpose of matrix e, plus its bias.
  Array<Sum> forward(int64_t e, const Array<Sum>& row) const {
    Array<Sum> out(shape_[1]);
    for (int64_t n = 0; n < shape_[1]; ++n) {
      for (int64_t k = 0; k < shape_[2]; ++k) add(out[n], row[k].times(at(e, n, k)));
      out[n].add(bias(e, n));
    }
    return out;
  }

  /// A row of N times matrix e.
  Array<Sum> backward(int64_t e, const Array<Sum>& row) const {
    Array<Sum> out(shape_[2]);
    for (int64_t n = 0; n < shape_[1]; ++n) {
      for (int64_t k = 0; k < shape_[2]; ++k) add(out[k], row[n].times(at(e, n, k)));
    }
    return out;
  }

  double bias(int64_t e, int64_t n) const { return bias_[(e * shape_[1]) + n]; }

  static void add(Sum& total, const Sum& term) {
    total = {total.value + term.value, total.magnitude + term.magnitude};
  }

 private:
  double at(int64_t e, int64_t n, int64_t k) const {
    return values_[(((e * shape_[1]) + n) * shape_[2]) + k];
  }

  Dims shape_;
  Array<double> values_;
  Array<double> bias_;
};

Array<Sum> row_of(const Array<double>& values, int64_t row, int64_t length) {
  Array<Sum> out(length);
  for (int64_t i = 0; i < length; ++i) out[i].add(values[(row * length) + i]);
  return out;
}

void add_to_row(Array<Sum>& out, int64_t row, const Array<Sum>& terms, double factor = 1) {
  for (int64_t i = 0; i < terms.size(); ++i) {
    Matrices::add(out[(row * terms.size()) + i], terms[i].times(factor));
  }
}

/// Calls `body(e, row)` for each row that is in a group.
template <class Body>
void for_each_row(const TensorView& offsets_view, Body body) {
  const Array<double> offsets = to_doubles(offsets_view);
  for (int64_t e = 0; e + 1 < offsets.size(); ++e) {
    for (int64_t row = std::llround(offsets[e]); row < std::llround(offsets[e + 1]); ++row) {
      body(e, row);
    }
  }
}

Sum times(const Sum& a, const Sum& b) {
  return {a.value * b.value, (a.magnitude * std::abs(b.value)) + (std::abs(a.value) * b.magnitude)};
}

/// Allows for rounding `sum` to `dtype`.
Sum roundable(Sum sum, DType dtype) {
  if (dtype == DType::bfloat16) sum.magnitude += std::abs(sum.value) * 0x1p-8 / float_error;
  if (dtype == DType::float16) {
    sum.magnitude += std::max(std::abs(sum.value) * 0x1p-11, 0x1p-25) / float_error;
  }
  return sum;
}

/// The magnitudes cover all that the errors of `gate` and `up` can change, even across a limit.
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
  Matrices gate{inputs.experts.gate, inputs.experts.gate_bias};
  Matrices up{inputs.experts.up, inputs.experts.up_bias};
  Matrices down{inputs.experts.down, inputs.experts.down_bias};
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

Array<Sum> grouped_reference(const GroupedInputs& inputs) {
  const auto* plain = std::get_if<TensorView>(&inputs.product.a);
  const Array<double> a = plain != nullptr
                              ? to_doubles(*plain)
                              : dequantize_reference(std::get<MXTensor>(inputs.product.a));
  const Matrices b(inputs.product.b, inputs.product.options.bias);
  const int64_t depth = logical_shape(inputs.product.b)[2];
  Array<Sum> out(product(grouped_result_shape(inputs)));
  for_each_row(inputs.offsets, [&](int64_t e, int64_t row) {
    add_to_row(out, row, b.forward(e, row_of(a, row, depth)));
  });
  return out;
}

ReferenceGradients grouped_backward_reference(const TensorView& grad_view, const MXTensor& b_tensor,
                                              const TensorView& offsets) {
  const GradientShapes shapes = grouped_gradient_shapes(grad_view, b_tensor, offsets);
  const Array<double> grad = to_doubles(grad_view);
  const Matrices b(b_tensor);
  ReferenceGradients out{Array<Sum>(product(shapes.a)), Array<Sum>(product(shapes.bias))};
  for_each_row(offsets, [&](int64_t e, int64_t row) {
    const Array<Sum> incoming = row_of(grad, row, grad_view.shape[1]);
    add_to_row(out.a, row, b.backward(e, incoming));
    add_to_row(out.bias, e, incoming);
  });
  return out;
}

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
      Matrices::add(out.weight[slot], times(back[i], gated[i].hidden));
      gates[i] = roundable(times(back[i], gated[i].by_gate), dtype);
      ups[i] = roundable(times(back[i], gated[i].by_up), dtype);
    }
    for (int64_t h = 0; h < incoming.size(); ++h) {
      Matrices::add(out.weight[slot], incoming[h].times(block.down.bias(e, h)));
    }
    add_to_row(out.x, token, block.gate.backward(e, gates), block.weight[slot]);
    add_to_row(out.x, token, block.up.backward(e, ups), block.weight[slot]);
  });
  return out;
}

}  // namespace tilewright::mx
