// The public mx_experts and its backward pass: their checks, and the choice of back end.
#include <cmath>
#include <vector>

#include "ops/dispatch.h"
#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/product_checks.h"

namespace tilewright {
namespace mx {
namespace {

void check_routing(Checks& check, const ExpertsInputs& inputs) {
  const Argument x{"x", inputs.x};
  const Argument index{"index", inputs.index};
  const Argument weight{"weight", inputs.weight};
  check.tensor(x, floats);
  check.min_rank(x, 1, "[..., H]");
  check.tensor(index, indices);
  const int last = x->rank() - 1;
  if (index->rank() != x->rank() || slice(index->shape, 0, last) != slice(x->shape, 0, last)) {
    check.fail("index must have shape [..., slots] with the leading axes of x ", x->shape, ", got ",
               index->shape);
  }
  check.tensor(weight, floats);
  check.shape(weight, index->shape, index);
}

/// Returns the shape of `gate`, [E, I, H].
Dims check_matrices(Checks& check, const MXExperts& experts, const Dims& x) {
  const int64_t width = x[x.size() - 1];
  const Dims gate = check_tensor(check, TILEWRIGHT_PARTS_OF("gate"), experts.gate);
  if (gate.size() != 3 || gate[2] != width) {
    check.fail("gate must have shape [E, I, ", width, "] to match x ", x, ", got ", gate);
  }
  const auto match_gate = [&](const char* name, const Dims& shape, const Dims& expected) {
    if (shape != expected) {
      check.fail(name, " must have shape ", expected, " to match gate ", gate, ", got ", shape);
    }
  };
  match_gate("up", check_tensor(check, TILEWRIGHT_PARTS_OF("up"), experts.up), gate);
  match_gate("down", check_tensor(check, TILEWRIGHT_PARTS_OF("down"), experts.down),
             {gate[0], width, gate[1]});
  if (experts.up.format != experts.gate.format) {
    check.fail("up must have format ", name_of(experts.gate.format), " to match gate, got ",
               name_of(experts.up.format));
  }

  const auto check_bias = [&](const char* name, const std::optional<TensorView>& bias, int64_t n) {
    if (!bias) return;
    check.tensor({name, *bias}, floats);
    match_gate(name, bias->shape, {gate[0], n});
  };
  check_bias("gate_bias", experts.gate_bias, gate[1]);
  check_bias("up_bias", experts.up_bias, gate[1]);
  check_bias("down_bias", experts.down_bias, width);
  return gate;
}

void check_activation(const Checks& check, const GatedActivation& activation) {
  const auto [alpha, limit, up_offset] = activation;
  if (!std::isfinite(alpha)) check.fail("alpha must be finite, got ", alpha);
  if (!(limit > 0)) check.fail("limit must be above 0, or inf for none, got ", limit);
  if (!std::isfinite(up_offset)) check.fail("up_offset must be finite, got ", up_offset);
}

ExpertsShape check_inputs(Checks& check, const ExpertsInputs& inputs) {
  check_routing(check, inputs);
  const Dims gate = check_matrices(check, inputs.experts, inputs.x.shape);
  check_activation(check, inputs.experts.activation);

  const int64_t first = inputs.experts.first_expert;
  const int64_t total = inputs.experts.total_experts.value_or(gate[0]);
  if (total < gate[0]) {
    check.fail("total_experts must be at least the ", gate[0], " of gate ", gate, ", got ", total);
  }
  if (first < 0 || first > total - gate[0]) {
    check.fail("first_expert must be in [0, ", total - gate[0], "] for ", gate[0], " of ", total,
               " total_experts, got ", first);
  }
  const int last = inputs.x.rank() - 1;
  return {.tokens = product(slice(inputs.x.shape, 0, last)),
          .slots = inputs.index.shape[last],
          .width = gate[2],
          .inner = gate[1],
          .held = {first, first + gate[0]},
          .total_experts = total};
}

/// Lists every input tensor, since an output must share memory with none of them.
std::vector<OptionalArgument> tensors_of(const ExpertsInputs& inputs) {
  const MXExperts& experts = inputs.experts;
  std::vector<OptionalArgument> tensors{{"x", inputs.x},
                                        {"index", inputs.index},
                                        {"weight", inputs.weight},
                                        {"gate_bias", experts.gate_bias},
                                        {"up_bias", experts.up_bias},
                                        {"down_bias", experts.down_bias}};
  list_parts(tensors, TILEWRIGHT_PARTS_OF("gate"), experts.gate);
  list_parts(tensors, TILEWRIGHT_PARTS_OF("up"), experts.up);
  list_parts(tensors, TILEWRIGHT_PARTS_OF("down"), experts.down);
  return tensors;
}

}  // namespace

ExpertsShape experts_shape(const char* op, const ExpertsInputs& inputs) {
  Checks check(op);
  return check_inputs(check, inputs);
}

}  // namespace mx

void mx_experts(const TensorView& x, const TensorView& index, const TensorView& weight,
                const MXExperts& experts, const MutableTensorView& out, Precision precision,
                const Context& context) {
  Checks check(mx::experts_name);
  const mx::ExpertsInputs inputs{x, index, weight, experts, precision};
  const mx::ExpertsShape shape = mx::check_inputs(check, inputs);
  const Argument source{"x", x};
  check.results({{"out", out, floats, x.shape, nullptr, &source}}, mx::tensors_of(inputs));
  if (element_count(out) == 0) return;

  dispatch(mx::experts_name, out.device, context,
           [&](auto& call) { mx::run_experts(call, inputs, shape, out); });
}

void mx_experts_backward(const TensorView& grad, const TensorView& x, const TensorView& index,
                         const TensorView& weight, const MXExperts& experts,
                         const ExpertGradients& out, const Context& context) {
  Checks check(mx::experts_backward_name);
  const mx::ExpertsInputs inputs{x, index, weight, experts};
  const mx::ExpertsShape shape = mx::check_inputs(check, inputs);
  check.tensor({"grad", grad}, floats);
  check.shape({"grad", grad}, x.shape, {"x", x});
  std::vector<OptionalArgument> tensors = mx::tensors_of(inputs);
  tensors.push_back({"grad", grad});
  check.results(
      {{"out.x", out.x, floats, x.shape}, {"out.weight", out.weight, floats, weight.shape}},
      tensors);
  const ExpertGradients wanted{mx::unless_empty(out.x), mx::unless_empty(out.weight)};
  if (!wanted.x && !wanted.weight) return;

  dispatch(mx::experts_backward_name, grad.device, context,
           [&](auto& call) { mx::run_experts_backward(call, grad, inputs, shape, wanted); });
}

}  // namespace tilewright
