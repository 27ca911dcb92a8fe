// mx_experts and its backward pass on a GPU: their scratch memory and launches.
#include "ops/mx/experts/cuda/experts_cuda_plan.h"
#include "ops/mx/experts/cuda/route_slots.h"
#include "ops/mx/matmul/cuda/backward_launches.h"
#include "ops/mx/matmul/cuda/matrix_launches.h"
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
  Block(cuda::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape, bool is_backward)
      : gate(call, inputs.experts.gate, inputs.experts.gate_bias),
        up(call, inputs.experts.up, inputs.experts.up_bias),
        down(call, inputs.experts.down, inputs.experts.down_bias),
        terms(terms_in(inputs.x.dtype)),
        plan(make_cuda_experts_plan(call.op(),
                                    {.shape = shape,
                                     .terms = terms,
                                     .gate_and_up = {gate.format, suit_tma(gate) && suit_tma(up)},
                                     .down = {down.format, suit_tma(down)},
                                     .is_backward = is_backward},
                                    call.gpu, test_switches::forced_tile)),
        rows(plan.round_tokens * shape.slots),
        call_(call),
        shape_(shape),
        x_(rows_of(call.input(inputs.x, 1))),
        index_(integers_of(call, inputs.index)),
        weight_(call.input(inputs.weight, inputs.weight.rank())),
        finding_{call.op(), "index", inputs.index.shape, {0, shape.total_experts}, 0, 0} {
    const CudaGroupedProduct& product = plan.gate_and_up;
    const int64_t x_rows = product.choice.hopper() != nullptr ? rows : plan.round_tokens;
    const int parts = plan.fuses_activation ? 0 : product.choice.parts();
    const auto [bands, integers, panels, sums] = take_together(
        call.scratch(),
        {product.cut.bands * bytes_of<Band>, ((2 * rows) + shape.held.size() + 1) * bytes_of<int>,
         x_rows * terms * words_in(shape.width) * 4, parts * rows * terms * 2 * shape.inner * 4});
    list_ = {product.cut, static_cast<Band*>(bands)};
    integers_ = static_cast<int*>(integers);
    x_panels_ = panels_at(panels, x_rows, shape.width);
    gate_and_up = {static_cast<float*>(sums), rows, 2 * shape.inner, parts, terms};
  }

  int64_t rounds() const { return ceil_div(shape_.tokens, plan.round_tokens); }

  Panels panels_at(void* words, int64_t count, int64_t k) const {
    return {static_cast<std::uint32_t*>(words), k, words_in(k), static_cast<int>(count), terms};
  }

  Tokens tokens_of(const Panels& panels, const BandList& list) const {
    return {panels.words, panels.rows * terms, terms, list};
  }

  /// Routes and packs the round's tokens. `later` gets the bands of the products after gate and up.
  Slots route(int64_t round, const BandList& later) const {
    const Range tokens = nth_part(round, plan.round_tokens, shape_.tokens);
    const Slots slots{.index = index_,
                      .first_token = tokens.begin,
                      .tokens = static_cast<int>(tokens.size()),
                      .per_token = static_cast<int>(shape_.slots),
                      .held = shape_.held,
                      .row_of_slot = integers_,
                      .token_of_row = integers_ + rows};
    call_.launch(plan.route, route_kernel(),
                 {slots, integers_ + (2 * rows), list_, later, static_cast<int>(rows), finding_,
                  call_.report, x_, x_panels_});
    call_.launch(plan.gather, pack_kernel(x_.dtype),
                 {.data = x_.rows,
                  .scale = {},
                  .first_row = tokens.begin,
                  .k = shape_.width,
                  .terms = terms,
                  .tokens = x_panels_.rows * terms,
                  .chunks = chunks(),
                  .panels = x_panels_.words,
                  .sources = slots.token_of_row});
    return slots;
  }

  /// Fills `gate_and_up`.
  void sum_gate_and_up(const Slots& slots) const {
    const CudaGroupedProduct& product = plan.gate_and_up;
    const Tokens x = tokens_of(x_panels_, list_);
    const Result of_gate = result_of(columns(view_of(gate_and_up), 0, shape_.inner), 0, gate.bias);
    const Result of_up =
        result_of(columns(view_of(gate_and_up), shape_.inner, shape_.inner), 0, up.bias);
    if (const PortableChoice* portable = product.choice.portable()) {
      call_.launch(product.launch, portable_kernel(gate.format, portable->tile),
                   {.factors = {gate.factor(of_gate), up.factor(of_up)},
                    .has_two_factors = true,
                    .panels = x.panels,
                    .panel_tokens = x.count,
                    .tokens = static_cast<int>(rows * terms),
                    .terms = terms,
                    .chunks = chunks(),
                    .split_k = portable->split_k,
                    .bands = list_.bands,
                    .sources = slots.token_of_row});
    } else {
      multiply(call_, product.choice, product.launch, x, gate, of_gate);
      multiply(call_, product.choice, product.launch, x, up, of_up);
    }
  }

  /// Fills `hidden` with the activation of gate and up.
  void activate(const Slots& slots, const GatedActivation& activation, const Panels& hidden) const {
    if (plan.fuses_activation) {
      multiply_gated(call_, *plan.gate_and_up.choice.hopper(), plan.gate_and_up.launch,
                     tokens_of(x_panels_, list_), gate, up, activation, hidden.words);
    } else {
      sum_gate_and_up(slots);
      call_.launch(plan.activate, activate_kernel(), {slots, gate_and_up, activation, hidden});
    }
  }

  void mix(const Slots& slots, const Partial& results, const TensorView& out) const {
    call_.launch(plan.mix, mix_kernel(),
                 {slots, results, shape_.width, weight_.data, weight_.dtype, rows_of(out)});
  }

  const Matrices gate;
  const Matrices up;
  const Matrices down;
  const int terms;
  const CudaExpertsPlan plan;
  const int64_t rows;  ///< The most that a round's products can have.
  Partial gate_and_up{};

 private:
  int chunks() const { return static_cast<int>(ceil_div(shape_.width, chunk_size)); }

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
  const Block block(call, inputs, shape, /*is_backward=*/false);
  const MutableTensorView out = call.output(out_view, 1);

  const CudaGroupedProduct& down = block.plan.down;
  const int parts = down.choice.parts();
  const int64_t tokens = block.rows * block.terms;
  const auto [bands, words, sums] = take_together(
      call.scratch(), {down.cut.bands * bytes_of<Band>, tokens * words_in(shape.inner) * 4,
                       parts * tokens * shape.width * 4});
  const BandList list{down.cut, static_cast<Band*>(bands)};
  const Panels hidden = block.panels_at(words, block.rows, shape.inner);
  const Partial results{static_cast<float*>(sums), block.rows, shape.width, parts, block.terms};

  for (int64_t round = 0; round < block.rounds(); ++round) {
    const Slots slots = block.route(round, list);
    block.activate(slots, inputs.experts.activation, hidden);
    multiply(call, down.choice, down.launch, block.tokens_of(hidden, list), block.down,
             result_of(view_of(results), 0, block.down.bias));
    block.mix(slots, results, out);
  }
}

void run_experts_backward(cuda::Call& call, const TensorView& grad_view,
                          const ExpertsInputs& inputs, const ExpertsShape& shape,
                          const ExpertGradients& out) {
  cuda::throw_deferred_error();
  const Block block(call, inputs, shape, /*is_backward=*/true);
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
    const Slots slots = block.route(round, list);
    block.sum_gate_and_up(slots);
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
