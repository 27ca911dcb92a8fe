// mx_experts and its backward pass on a GPU: their scratch memory and launches.
#include "ops/mx/experts/cuda/experts_cuda_plan.h"
#include "ops/mx/experts/cuda/route_slots.h"
#include "ops/mx/matmul/cuda/backward_launches.h"
#include "test_switches.h"

namespace tilewright::mx {

using namespace on_cuda;

namespace {

FloatRows rows_of(const TensorView& view) { return {{view, view.rank() - 1}, view.dtype}; }

/// `count` columns of a matrix, from `first`.
MutableTensorView columns(MutableTensorView view, int64_t first, int64_t count) {
  view.data = advanced(view.data, first * size_of(view.dtype));
  return narrowed(view, count);
}

/// What the forward and the backward pass share: their inputs, and the first and last launches of a
/// round.
class Block {
 public:
  Block(cuda::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape)
      : terms(terms_in(inputs.x.dtype)),
        plan(make_cuda_experts_plan(call.op(), shape, terms, call.gpu, test_switches::forced_tile,
                                    inputs.experts.gate.format)),
        rows(plan.round_tokens * shape.slots),
        gate(call, inputs.experts.gate, inputs.experts.gate_bias),
        up(call, inputs.experts.up, inputs.experts.up_bias),
        down(call, inputs.experts.down, inputs.experts.down_bias),
        call_(call),
        shape_(shape),
        x_(rows_of(call.input(inputs.x, 1))),
        index_(integers_of(call, inputs.index)),
        weight_(call.input(inputs.weight, inputs.weight.rank())),
        finding_{call.op(), "index", inputs.index.shape, {0, shape.total_experts}, 0, 0} {
    const CudaGroupedProduct& product = plan.gate_and_up;
    const auto [bands, integers, panels, sums] =
        take_together(call.scratch(), {product.cut.bands * bytes_of<Band>,
                                       ((2 * rows) + shape.held.size() + 1) * bytes_of<int>,
                                       plan.round_tokens * terms * words_in(shape.width) * 4,
                                       product.split_k * rows * terms * 2 * shape.inner * 4});
    list_ = {product.cut, static_cast<Band*>(bands)};
    integers_ = static_cast<int*>(integers);
    x_panels_ = panels_at(panels, plan.round_tokens, shape.width);
    gate_and_up = {static_cast<float*>(sums), rows, 2 * shape.inner, product.split_k, terms};
  }

  int64_t rounds() const { return ceil_div(shape_.tokens, plan.round_tokens); }

  Panels panels_at(void* words, int64_t count, int64_t k) const {
    return {static_cast<std::uint32_t*>(words), k, words_in(k), static_cast<int>(count), terms};
  }

  /// Routes the round's tokens, and fills `gate_and_up`.
  Slots start(int64_t round, const BandList& backward = {}) const {
    const Range tokens = nth_part(round, plan.round_tokens, shape_.tokens);
    const Slots slots{.index = index_,
                      .first_token = tokens.begin,
                      .tokens = static_cast<int>(tokens.size()),
                      .per_token = static_cast<int>(shape_.slots),
                      .held = shape_.held,
                      .row_of_slot = integers_,
                      .token_of_row = integers_ + rows};
    call_.launch(
        plan.route, route_kernel(),
        {slots, integers_ + (2 * rows), list_, backward, finding_, call_.report, x_, x_panels_});

    const auto factor = [&](const Matrices& matrices, int64_t first) {
      const MutableTensorView half = columns(view_of(gate_and_up), first, shape_.inner);
      return matrices.factor(result_of(half, 0, matrices.bias));
    };
    multiply(plan.gate_and_up, gate.format, x_panels_,
             {.factors = {factor(gate, 0), factor(up, shape_.inner)},
              .has_two_factors = true,
              .sources = slots.token_of_row});
    return slots;
  }

  /// The caller's `args` need only give the weights and the activations' sources. The rest is
  /// filled in here.
  void multiply(const CudaGroupedProduct& product, MXFormat format, const Panels& panels,
                PortableArgs args) const {
    args.panels = panels.words;
    args.panel_tokens = panels.rows * terms;
    args.tokens = static_cast<int>(rows * terms);
    args.terms = terms;
    args.chunks = static_cast<int>(ceil_div(panels.k, chunk_size));
    args.split_k = product.split_k;
    args.bands = list_.bands;
    call_.launch(product.launch, portable_kernel(format, product.tile), args);
  }

  void mix(const Slots& slots, const Partial& results, const TensorView& out) const {
    call_.launch(plan.mix, mix_kernel(),
                 {slots, results, shape_.width, weight_.data, weight_.dtype, rows_of(out)});
  }

  const int terms;
  const CudaExpertsPlan plan;
  const int64_t rows;  ///< The most that a round's products can have.
  const Matrices gate;
  const Matrices up;
  const Matrices down;
  Partial gate_and_up{};

 private:
  const cuda::Call& call_;
  ExpertsShape shape_;
  FloatRows x_;
  Integers index_;
  TensorView weight_;
  cuda::IndexReport::Finding finding_;
  BandList list_;
  int* integers_;
  Panels x_panels_{};
};

}  // namespace

void run_experts(cuda::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape,
                 const MutableTensorView& out_view) {
  cuda::throw_deferred_error();
  const Block block(call, inputs, shape);
  const MutableTensorView out = call.output(out_view, 1);

  const CudaExpertsPlan& plan = block.plan;
  const int64_t tokens = block.rows * block.terms;
  const auto [words, sums] = take_together(
      call.scratch(),
      {tokens * words_in(shape.inner) * 4, plan.down.split_k * tokens * shape.width * 4});
  const Panels hidden = block.panels_at(words, block.rows, shape.inner);
  const Partial results{static_cast<float*>(sums), block.rows, shape.width, plan.down.split_k,
                        block.terms};
  const Factor down = block.down.factor(result_of(view_of(results), 0, block.down.bias));

  for (int64_t round = 0; round < block.rounds(); ++round) {
    const Slots slots = block.start(round);
    call.launch(plan.activate, activate_kernel(),
                {slots, block.gate_and_up, inputs.experts.activation, hidden});
    block.multiply(plan.down, block.down.format, hidden, {.factors = {down}});
    block.mix(slots, results, out);
  }
}

void run_experts_backward(cuda::Call& call, const TensorView& grad_view,
                          const ExpertsInputs& inputs, const ExpertsShape& shape,
                          const ExpertGradients& out) {
  cuda::throw_deferred_error();
  const Block block(call, inputs, shape);
  const TensorView grad = as_matrix(call, grad_view);
  const MutableTensorView out_x = call.optional_output(out.x, 1);
  const MutableTensorView out_weight = call.optional_output(out.weight, inputs.weight.rank());

  // The gradients of gate and up are never float16, which could overflow or underflow where the
  // final result does not.
  const DType dtype = inputs.x.dtype == DType::bfloat16 ? DType::bfloat16 : DType::float32;
  const int64_t rows = block.rows;
  const int64_t x_rows = out.x ? rows : 0;
  const auto [bands, backs, inner_gradients, sums] = take_together(
      call.scratch(), {block.plan.backward.bands * bytes_of<Band>, rows * shape.inner * 4,
                       x_rows * 2 * shape.inner * size_of(dtype), 2 * x_rows * shape.width * 4});
  const BandList list{block.plan.backward, static_cast<Band*>(bands)};
  const MutableTensorView back(backs, DType::float32, {rows, shape.inner});
  const MutableTensorView gradients(inner_gradients, dtype, {x_rows, 2 * shape.inner});

  // The gradients through gate and through up are two parts of one sum.
  const Partial results{static_cast<float*>(sums), x_rows, shape.width, 2, 1};
  const auto through = [&](const Matrices& matrices, int part) {
    return BackwardProduct(
        call, columns(gradients, part * shape.inner, shape.inner), matrices,
        {results.sums + (part * x_rows * shape.width), DType::float32, {x_rows, shape.width}},
        list);
  };
  const BackwardProduct through_down(call, grad, block.down, back, list);
  const BackwardProduct through_gate = through(block.gate, 0);
  const BackwardProduct through_up = through(block.up, 1);

  for (int64_t round = 0; round < block.rounds(); ++round) {
    const Slots slots = block.start(round, list);
    through_down.run(slots.token_of_row, slots.first_token);
    call.launch(block.plan.differentiate, differentiate_kernel(),
                {.slots = slots,
                 .gate_and_up = block.gate_and_up,
                 .activation = inputs.experts.activation,
                 .back = static_cast<const float*>(backs),
                 .gradients = out.x ? gradients.data : nullptr,
                 .gradients_dtype = dtype,
                 .grad = rows_of(grad),
                 .width = shape.width,
                 .down_bias = block.down.bias,
                 .out_weight = out_weight.data,
                 .out_weight_dtype = out_weight.dtype});
    if (!out.x) continue;
    through_gate.run();
    through_up.run();
    block.mix(slots, results, out_x);
  }
}

}  // namespace tilewright::mx
