// The expert block. Slots become rows, sorted by expert, which pass through the products in waves.
// Only the last product's rows are all kept, to be added up in the order of each token's slots.
#include <numeric>

#include "ops/mx/experts/cpu/gate_kernels.h"
#include "ops/mx/experts/cpu/routing.h"
#include "ops/mx/matmul/cpu/wave_products.h"

namespace tilewright::mx {
namespace {

constexpr int64_t strip = 512;

/// What the forward and the backward pass share.
struct Block {
  Block(const char* op, cpu::Call& cpu_call, const ExpertsInputs& inputs, const ExpertsShape& sizes)
      : call(cpu_call),
        shape(sizes),
        routing(op, call, inputs.index, shape),
        waves(make_waves(routing.offsets)),
        x(call, inputs.x, routing.token_of_row),
        gate(call, inputs.experts.gate, inputs.experts.gate_bias),
        up(call, inputs.experts.up, inputs.experts.up_bias),
        down(call, inputs.experts.down, inputs.experts.down_bias),
        weights(call.scratch().take<float>(shape.tokens, shape.slots)) {
    const int64_t slots = shape.tokens * shape.slots;
    const TensorView dense = call.input(inputs.weight, inputs.weight.rank());
    call.kernels<MatmulKernels>().widen({dense.dtype, dense.data, slots}, weights);
  }

  MutableTensorView take_rows(int64_t rows, int64_t cols, DType dtype = DType::float32) const {
    return {call.scratch().take<std::byte>(rows, cols * size_of(dtype)), dtype, {rows, cols}};
  }

  /// [rows of a wave, I]
  MutableTensorView take_hidden(DType dtype = DType::float32) const {
    return take_rows(std::min(routing.rows(), Wave::max_rows), shape.inner, dtype);
  }

  /// out[t] = sum over s of weight[t, s] * rows[row of the slot]
  void combine(const MutableTensorView& rows, const RowWriter& out) const;

  cpu::Call& call;
  ExpertsShape shape;
  Routing routing;
  std::vector<Wave> waves;
  RowReader x;
  GroupMatrices gate;
  GroupMatrices up;
  GroupMatrices down;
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
    call.kernels<MatmulKernels>().store(out.part(token, cols), sums, 1, nullptr);
  });
}

/// grad[row] . down_bias[expert]
double bias_term(const Block& block, const RowReader& grad, int64_t row, int64_t expert) {
  if (!block.down.bias) return 0;
  double sum = 0;
  for (int64_t part = 0; part * strip < block.shape.width; ++part) {
    const Range cols = nth_part(part, strip, block.shape.width);
    float incoming[strip];
    float bias[strip];
    grad.read(row, cols, incoming);
    read_strided(block.call, *block.down.bias, expert, cols, bias);
    for (int64_t i = 0; i < cols.size(); ++i) sum += double{incoming[i]} * bias[i];
  }
  return sum;
}

/// A wave's values on their way back, each [rows, I].
struct Hidden {
  MutableTensorView gate;
  MutableTensorView up;
  MutableTensorView back;
};

/// Turns `gate` and `up` into their gradients, and finds those of the slots' weights.
void differentiate(const Block& block, const GatedActivation& activation, const Wave& wave,
                   const RowReader& grad, const Hidden& hidden, float* weight_gradients) {
  const int64_t inner = block.shape.inner;
  const std::vector<int64_t>& offsets = block.routing.offsets;
  const Split split(wave.rows.size(), block.call.hardware(wave.rows.size() * inner * 32).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t i) {
    float* back = row_of(hidden.back, i);
    block.call.kernels<GateKernels>().differentiate(activation, row_of(hidden.gate, i),
                                                    row_of(hidden.up, i), back, inner);
    const int64_t row = wave.rows.begin + i;
    const int64_t expert = std::ranges::upper_bound(offsets, row) - offsets.begin() - 1;
    weight_gradients[block.routing.slot_of_row[row]] = static_cast<float>(
        std::accumulate(back, back + inner, bias_term(block, grad, row, expert)));
  });
}

}  // namespace

void experts_on_cpu(const ExpertsInputs& inputs, const ExpertsShape& shape,
                    const MutableTensorView& out_view, const Context& context) {
  cpu::Call call(context);
  const Block block(experts_name, call, inputs, shape);

  // The hidden values are rounded only where that makes the second product faster.
  const bool fits_bfloat16 = block.x.fits_bfloat16();
  const Multiplier& multiplier = call.kernels<MatmulKernels>().multiplier(
      block.down.rows.format, fits_bfloat16, inputs.precision);
  const MutableTensorView hidden =
      block.take_hidden(multiplier.takes_bfloat16 ? DType::bfloat16 : DType::float32);
  const RowReader hidden_rows(call, TensorView(hidden));
  const WaveProduct first(call, block.waves, block.gate, fits_bfloat16, inputs.precision,
                          {{block.up, inputs.experts.activation}});
  const WaveProduct second(call, block.waves, block.down, fits_bfloat16, inputs.precision);
  const MutableTensorView results = block.take_rows(block.routing.rows(), shape.width);
  const Output out = call.output(out_view, 1);

  for (std::size_t wave = 0; wave < block.waves.size(); ++wave) {
    const int64_t row = block.waves[wave].rows.begin;
    first.run(wave, block.x.from(row), RowWriter(hidden));
    second.run(wave, hidden_rows, RowWriter(results).from(row));
  }
  block.combine(results, RowWriter(out.view));
  call.finish(out);
}

void experts_backward_on_cpu(const TensorView& grad_view, const ExpertsInputs& inputs,
                             const ExpertsShape& shape, const ExpertGradients& out,
                             const Context& context) {
  cpu::Call call(context);
  const Block block(experts_backward_name, call, inputs, shape);
  const RowReader grad(call, grad_view, block.routing.token_of_row);
  const Hidden hidden{block.take_hidden(), block.take_hidden(), block.take_hidden()};
  const RowReader gate_gradients(call, TensorView(hidden.gate));
  const RowReader up_gradients(call, TensorView(hidden.up));
  const WaveProduct gate(call, block.waves, block.gate, block.x.fits_bfloat16(), Precision::exact);
  const WaveProduct up(call, block.waves, block.up, block.x.fits_bfloat16(), Precision::exact);
  const WaveGradient to_hidden(call, block.waves, block.down);
  const WaveGradient to_x(call, block.waves, block.gate);
  const MutableTensorView results = block.take_rows(out.x ? block.routing.rows() : 0, shape.width);
  const int64_t slots = shape.tokens * shape.slots;
  auto* weight_gradients = call.scratch().take<float>(slots);
  const Output out_x = out.x ? call.output(*out.x, 1) : Output{};
  const Output out_weight = out.weight ? call.output(*out.weight, out.weight->rank()) : Output{};

  std::fill_n(weight_gradients, slots, 0.0F);
  for (std::size_t wave = 0; wave < block.waves.size(); ++wave) {
    const int64_t row = block.waves[wave].rows.begin;
    gate.run(wave, block.x.from(row), RowWriter(hidden.gate));
    up.run(wave, block.x.from(row), RowWriter(hidden.up));
    to_hidden.run(wave, {{grad.from(row), block.down}}, RowWriter(hidden.back));
    differentiate(block, inputs.experts.activation, block.waves[wave], grad, hidden,
                  weight_gradients);
    if (out.x) {
      to_x.run(wave, {{gate_gradients, block.gate}, {up_gradients, block.up}},
               RowWriter(results).from(row));
    }
  }
  if (out.x) block.combine(results, RowWriter(out_x.view));
  if (out.weight) {
    cpu::parallel_for(1, [&](int64_t /*worker*/) {  // for its rounding mode
      call.kernels<MatmulKernels>().store({out.weight->dtype, out_weight.view.data, slots},
                                          weight_gradients, 1, nullptr);
    });
  }
  call.finish(out_x);
  call.finish(out_weight);
}

}  // namespace tilewright::mx
