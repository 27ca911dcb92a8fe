// mx_experts and its backward pass on the CPU.
//
// A *slot* is one of the experts that a token is routed to. Each slot becomes a row, and the rows,
// sorted by expert, pass through the products in rounds. Only the results of the last product are
// kept for all rounds, so that each token's rows can be added up in the order of its slots.
#include <numeric>

#include "ops/mx/experts/cpu/gate_kernels.h"
#include "ops/mx/experts/cpu/routing.h"
#include "ops/mx/matmul/cpu/product.h"

namespace tilewright::mx {

using namespace on_cpu;

namespace {

/// How many columns are summed at a time, in a buffer on the stack.
constexpr int64_t strip = 512;

/// What the forward and the backward pass share.
struct Block {
  Block(const char* op, cpu::Call& cpu_call, const ExpertsInputs& inputs, const ExpertsShape& sizes)
      : call(cpu_call),
        shape(sizes),
        routing(op, call, inputs.index, shape),
        max_rows(round_rows(std::max(shape.width, shape.inner))),
        rounds(make_rounds(routing.offsets, max_rows)),
        x(call, inputs.x, routing.token_of_row),
        gate(call, inputs.experts.gate, inputs.experts.gate_bias),
        up(call, inputs.experts.up, inputs.experts.up_bias),
        down(call, inputs.experts.down, inputs.experts.down_bias),
        weights(call.scratch().take<float>(shape.tokens, shape.slots)) {
    const int64_t slots = shape.tokens * shape.slots;
    const TensorView dense = call.input(inputs.weight, inputs.weight.rank());
    call.kernels<RowKernels>().widen({dense.dtype, dense.data, slots}, weights);
  }

  MutableTensorView take_rows(int64_t rows, int64_t cols) const {
    return {call.scratch().take<float>(rows, cols), DType::float32, {rows, cols}};
  }

  /// Allocates [rows of a round, I] floats.
  MutableTensorView take_hidden() const {
    return take_rows(std::min(routing.rows(), max_rows), shape.inner);
  }

  int terms_of_x() const { return terms_of(call, x, routing.rows(), shape.width); }

  /// out[t] = sum over s of weight[t, s] * rows[row of the slot]
  void combine(const MutableTensorView& rows, const RowWriter& out) const;

  cpu::Call& call;
  ExpertsShape shape;
  Routing routing;
  int64_t max_rows;
  std::vector<Round> rounds;
  RowReader x;
  Matrices gate;
  Matrices up;
  Matrices down;
  float* weights;
};

float* row_of(const MutableTensorView& rows, int64_t row) {
  return static_cast<float*>(rows.data) + (row * rows.shape[1]);
}

void Block::combine(const MutableTensorView& rows, const RowWriter& out) const {
  const int64_t strips = ceil_div(shape.width, strip);
  const int64_t bytes = byte_count(rows) + (shape.tokens * shape.width * bytes_of<float>);
  const Split split(shape.tokens * strips, call.hardware(bytes).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t unit) {
    const int64_t token = unit / strips;
    const Range cols = nth_part(unit % strips, strip, shape.width);
    float sums[strip];
    std::fill_n(sums, cols.size(), 0.0F);
    for (int64_t slot = token * shape.slots; slot < (token + 1) * shape.slots; ++slot) {
      if (routing.row_of_slot[slot] == Routing::elsewhere) continue;
      const float* values = row_of(rows, routing.row_of_slot[slot]) + cols.begin;
      const float weight = weights[slot];
      for (int64_t i = 0; i < cols.size(); ++i) sums[i] += weight * values[i];
    }
    call.kernels<RowKernels>().finish(out.part(token, cols), {sums});
  });
}

/// Returns the dot product of grad[row] and down_bias[expert], which is the bias's part in the
/// gradient of a slot's weight.
double bias_term(const Block& block, const RowReader& grad, int64_t row, int64_t expert) {
  double sum = 0;
  for (int64_t part = 0; part * strip < block.shape.width; ++part) {
    const Range cols = nth_part(part, strip, block.shape.width);
    float incoming[strip];
    float bias[strip];
    if (block.down.bias(expert, cols, bias) == nullptr) return 0;
    grad.read(row, cols, incoming);
    for (int64_t i = 0; i < cols.size(); ++i) sum += double{incoming[i]} * bias[i];
  }
  return sum;
}

/// The buffers of one round of the backward pass, each [rows, I].
struct Hidden {
  MutableTensorView gate;
  MutableTensorView up;
  MutableTensorView back;  ///< The gradient of the hidden values, before the slot's weight.
};

/// Turns `hidden.gate` and `hidden.up` into their gradients, and computes the gradients of the
/// slots' weights.
void differentiate(const Block& block, const GatedActivation& activation, const Round& round,
                   const RowReader& grad, const Hidden& hidden, float* weight_gradients) {
  const int64_t inner = block.shape.inner;
  const std::vector<int64_t>& offsets = block.routing.offsets;
  const Split split(round.rows.size(), block.call.hardware(round.rows.size() * inner * 32).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t i) {
    float* back = row_of(hidden.back, i);
    block.call.kernels<GateKernels>().differentiate(activation, row_of(hidden.gate, i),
                                                    row_of(hidden.up, i), back, inner);
    const int64_t row = round.rows.begin + i;
    const int64_t expert = std::ranges::upper_bound(offsets, row) - offsets.begin() - 1;
    weight_gradients[block.routing.slot_of_row[row]] = static_cast<float>(
        std::accumulate(back, back + inner, bias_term(block, grad, row, expert)));
  });
}

}  // namespace

void run_experts(cpu::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape,
                 const MutableTensorView& out_view) {
  const Block block(experts_name, call, inputs, shape);

  const MutableTensorView hidden = block.take_hidden();
  const RowReader hidden_rows(call, TensorView(hidden));
  const int terms = block.terms_of_x();
  const Product first(call, block.rounds,
                      {Direction::forward, block.gate, terms, inputs.precision, &block.up});
  // The hidden values are float32, but we declare only as many terms as x has. An engine that is
  // faster with fewer terms may then round them, as far as x's dtype or `precision` allows.
  const Product second(call, block.rounds,
                       {Direction::forward, block.down, terms, inputs.precision});
  const RowSink activate = [&](int64_t row, Range cols, std::span<const RowSums> gate_and_up) {
    for (const RowSums& part : gate_and_up) {
      call.kernels<RowKernels>().finish({DType::float32, part.sums, cols.size()}, part);
    }
    call.kernels<GateKernels>().activate(inputs.experts.activation, gate_and_up[0].sums,
                                         gate_and_up[1].sums, row_of(hidden, row) + cols.begin,
                                         cols.size());
  };
  const MutableTensorView results = block.take_rows(block.routing.rows(), shape.width);
  const MutableTensorView out = call.output(out_view, 1);

  for (std::size_t round = 0; round < block.rounds.size(); ++round) {
    const int64_t row = block.rounds[round].rows.begin;
    first.run(round, block.x.from(row), activate);
    second.run(round, hidden_rows, RowWriter(results).from(row));
  }
  block.combine(results, RowWriter(out));
}

void run_experts_backward(cpu::Call& call, const TensorView& grad_view, const ExpertsInputs& inputs,
                          const ExpertsShape& shape, const ExpertGradients& out) {
  const Block block(experts_backward_name, call, inputs, shape);
  const RowReader grad(call, grad_view, block.routing.token_of_row);
  const Hidden hidden{block.take_hidden(), block.take_hidden(), block.take_hidden()};
  const RowReader gate_gradients(call, TensorView(hidden.gate));
  const RowReader up_gradients(call, TensorView(hidden.up));
  const int terms = block.terms_of_x();
  const Product gate_and_up(call, block.rounds,
                            {Direction::forward, block.gate, terms, Precision::exact, &block.up});
  const Operands by_down = backward_operands(call, block.down, grad, block.routing.rows());
  const Product to_hidden(call, block.rounds, by_down);

  // The gradients of gate and up are float32, so they take three terms. They can be too small to
  // split whenever x or the incoming gradient is.
  const bool is_tiny = terms == too_small_for_terms || by_down.terms == too_small_for_terms;
  const auto to_x = [&](const Matrices& b) {
    return Product(call, out.x ? block.rounds : std::span<const Round>(),
                   {.direction = Direction::backward,
                    .b = b,
                    .terms = is_tiny ? too_small_for_terms : 3,
                    .scales_activations = b.least_differing_scale().has_value()});
  };
  const Product from_gate = to_x(block.gate);
  const Product from_up = to_x(block.up);
  const MutableTensorView results = block.take_rows(out.x ? block.routing.rows() : 0, shape.width);
  const int64_t slots = shape.tokens * shape.slots;
  auto* weight_gradients = call.scratch().take<float>(slots);
  const MutableTensorView out_x = call.optional_output(out.x, 1);
  const MutableTensorView out_weight = call.optional_output(out.weight, inputs.weight.rank());

  const auto finish = call.kernels<RowKernels>().finish;
  std::fill_n(weight_gradients, slots, 0.0F);
  for (std::size_t round = 0; round < block.rounds.size(); ++round) {
    const int64_t row = block.rounds[round].rows.begin;
    gate_and_up.run(
        round, block.x.from(row), [&](int64_t i, Range cols, std::span<const RowSums> sums) {
          finish({DType::float32, row_of(hidden.gate, i) + cols.begin, cols.size()}, sums[0]);
          finish({DType::float32, row_of(hidden.up, i) + cols.begin, cols.size()}, sums[1]);
        });
    to_hidden.run(round, grad.from(row), RowWriter(hidden.back));
    differentiate(block, inputs.experts.activation, block.rounds[round], grad, hidden,
                  weight_gradients);
    if (!out.x) continue;
    from_gate.run(round, gate_gradients, RowWriter(results).from(row));
    from_up.run(round, up_gradients, [&](int64_t i, Range cols, std::span<const RowSums> sums) {
      float* total = row_of(results, row + i) + cols.begin;
      finish({DType::float32, total, cols.size()}, {sums[0].sums, sums[0].factors, total});
    });
  }
  if (out.x) block.combine(results, RowWriter(out_x));
  if (out.weight) {
    finish({out.weight->dtype, out_weight.data, slots}, {weight_gradients});
  }
}

}  // namespace tilewright::mx
