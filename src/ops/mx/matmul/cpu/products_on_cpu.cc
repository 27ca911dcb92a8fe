// mx_matmul, mx_grouped_matmul and their backward passes on the CPU. A plain product is a grouped
// one with a single group.
#include <array>

#include "ops/mx/matmul/cpu/bias_gradient.h"
#include "ops/mx/matmul/cpu/indices.h"
#include "ops/mx/matmul/cpu/product.h"
#include "ops/mx/matmul/grouped_matmul.h"

namespace tilewright::mx {

using namespace on_cpu;

namespace {

using Offsets = std::span<const int64_t>;

void zero_rows_in_no_group(const MutableTensorView& out, Offsets offsets) {
  const int last = out.rank() - 1;
  for (const Range unused :
       {Range{0, offsets.front()}, Range{offsets.back(), element_count(out) / out.shape[last]}}) {
    if (unused.size() == 0) continue;
    const MutableRows rows(out, last);
    for (int64_t row = unused.begin; row < unused.end; ++row) {
      std::fill_n(rows.at<std::byte>(row), out.shape[last] * size_of(out.dtype), std::byte{});
    }
  }
}

void multiply_groups(cpu::Call& call, const RowReader& a, Operands operands, Offsets offsets,
                     const MutableTensorView& out) {
  if (!operands.scales_activations) operands.activations = a.as_pairs();
  const int64_t depth = operands.direction == Direction::forward ? operands.b.k() : operands.b.n();
  const std::vector<Round> rounds = make_rounds(offsets, round_rows(depth));
  const Product product(call, rounds, operands);
  const RowWriter rows(out, call.should_stream(out, cpu::Stores::row_by_row));

  zero_rows_in_no_group(out, offsets);
  for (std::size_t round = 0; round < rounds.size(); ++round) {
    const int64_t first = rounds[round].rows.begin;
    product.run(round, a.from(first), rows.from(first));
  }
}

void forward(cpu::Call& call, const MatmulInputs& inputs, Offsets offsets,
             const MutableTensorView& out_view) {
  const RowReader a(call, inputs.a);
  const Matrices b(call, inputs.b, inputs.options.bias);
  const MutableTensorView out = call.output(out_view, 1);
  const int terms =
      terms_of(call, a.from(offsets.front()), offsets.back() - offsets.front(), b.k());
  multiply_groups(call, a, {Direction::forward, b, terms, inputs.options.precision}, offsets, out);
}

void backward(cpu::Call& call, const TensorView& grad_view, const MXTensor& b, Offsets offsets,
              const MatmulGradients& out) {
  const RowReader grad(call, grad_view);
  const MutableTensorView out_a = call.optional_output(out.a, 1);
  const MutableTensorView out_bias = call.optional_output(out.bias, 1);
  if (out.a) {
    const Matrices weights(call, b);
    const int64_t rows = offsets.back() - offsets.front();
    multiply_groups(call, grad, backward_operands(call, weights, grad.from(offsets.front()), rows),
                    offsets, out_a);
  }
  if (out.bias)
    sum_groups(call, grad, offsets, grad_view.shape[grad_view.rank() - 1], RowWriter(out_bias));
}

}  // namespace

void run_matmul(cpu::Call& call, const MatmulInputs& inputs, const Shape& shape,
                const MutableTensorView& out) {
  forward(call, inputs, std::array<int64_t, 2>{0, shape.m}, out);
}

void run_grouped(cpu::Call& call, const GroupedInputs& inputs, const Shape& shape,
                 const MutableTensorView& out) {
  forward(call, inputs.product, read_offsets(grouped_name, inputs.offsets, shape.m), out);
}

void run_backward(cpu::Call& call, const TensorView& grad, const MXTensor& b, const Shape& shape,
                  const MatmulGradients& out) {
  backward(call, grad, b, std::array<int64_t, 2>{0, shape.m}, out);
}

void run_grouped_backward(cpu::Call& call, const TensorView& grad, const MXTensor& b,
                          const TensorView& offsets, const Shape& shape,
                          const MatmulGradients& out) {
  backward(call, grad, b, read_offsets(grouped_backward_name, offsets, shape.m), out);
}

}  // namespace tilewright::mx
