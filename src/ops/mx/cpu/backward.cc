#include "ops/mx/backward.h"

#include <array>

#include "ops/mx/cpu/backward_kernels.h"
#include "ops/mx/cpu/convert.h"
#include "ops/mx/cpu/matmul_kernels.h"
#include "ops/mx/plan.h"

namespace tilewright::mx {
namespace {

/// `grad` as [M, N].
struct GradRows {
  DType dtype;
  Rows rows;

  PlainRow part(int64_t row, Range cols) const {
    return {dtype, rows.at<std::byte>(row) + (cols.begin * size_of(dtype)), cols.size()};
  }
};

FloatRow part_of(void* row, DType dtype, Range cols) {
  return {dtype, advanced(row, cols.begin * size_of(dtype)), cols.size()};
}

/// A tile's pieces of the weights' rows are too short for the hardware to prefetch.
void prefetch(const PackedRow& row, int64_t length) {
  __builtin_prefetch(row.scale);
  const int64_t bytes = data_bytes(row.format, length);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row.data + at);
  __builtin_prefetch(row.data + bytes - 1);
}

void multiply_by_weights(cpu::Call& call, const GradRows& grad, const MXTensor& b_tensor,
                         const Shape& shape, const MutableTensorView& out) {
  const BackwardPlan plan = make_backward_plan(shape, call.hardware(equivalent_bytes(shape)));
  const PackedRows b = packed_rows(call, b_tensor);
  const MutableRows out_rows(out, out.rank() - 1);
  const MatmulKernels& rows = call.kernels<MatmulKernels>();
  const DequantizeKernels& decoder = call.kernels<DequantizeKernels>();
  const BackwardKernels& kernels = call.kernels<BackwardKernels>();
  const auto buffers = call.worker_buffers<float>(plan.tile_floats(), plan.split.workers);
  constexpr int64_t depth = BackwardPlan::depth;
  constexpr int64_t grad_stride = BackwardPlan::grad_stride;
  constexpr int64_t rows_ahead = 8;
  const int64_t stride = plan.stride();

  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    float* weights = buffers[worker];
    float* sums = weights + (depth * stride);
    float* grads = sums + (plan.tile_rows * stride);
    std::fill_n(weights, depth * stride, 0.0F);  // a last, partial pack reads past the columns
    const Range share = plan.split.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      const auto [tokens, cols] = plan.tile(unit);
      std::fill_n(sums, tokens.size() * stride, 0.0F);
      for (int64_t step = 0; step * depth < shape.n; ++step) {
        const Range ns = nth_part(step, depth, shape.n);
        for (int64_t i = 0; i < ns.size(); ++i) {
          if (ns.begin + i + rows_ahead < shape.n)
            prefetch(b.at(ns.begin + i + rows_ahead, cols.begin), cols.size());
          decoder.dequantize({DType::float32, weights + (i * stride), cols.size()},
                             b.at(ns.begin + i, cols.begin));
        }
        for (int64_t i = 0; i < tokens.size(); ++i) {
          rows.widen(grad.part(tokens.begin + i, ns), grads + (i * grad_stride));
        }
        kernels.multiply(
            {grads, grad_stride, weights, sums, stride, tokens.size(), cols.size(), ns.size()});
      }
      for (int64_t i = 0; i < tokens.size(); ++i) {
        rows.store(part_of(out_rows.at<std::byte>(tokens.begin + i), out.dtype, cols),
                   sums + (i * stride), 1, nullptr);
      }
    }
  });
}

/// A worker takes strips of columns, and sums all their rows in float64.
void sum_rows(cpu::Call& call, const GradRows& grad, const Shape& shape,
              const MutableTensorView& out) {
  constexpr int64_t strip = 512;
  const MatmulKernels& rows = call.kernels<MatmulKernels>();
  const Split split(ceil_div(shape.n, strip),
                    call.hardware(shape.m * shape.n * bytes_of<float>).workers);
  cpu::parallel_for(split.workers, [&](int64_t worker) {
    const Range share = split.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      const Range cols = nth_part(unit, strip, shape.n);
      std::array<float, strip> values{};
      std::array<double, strip> sums{};
      for (int64_t row = 0; row < shape.m; ++row) {
        rows.widen(grad.part(row, cols), values.data());
        std::transform(sums.begin(), sums.begin() + cols.size(), values.begin(), sums.begin(),
                       [](double sum, float value) { return sum + value; });
      }
      std::ranges::transform(sums, values.begin(),
                             [](double sum) { return static_cast<float>(sum); });
      rows.store(part_of(out.data, out.dtype, cols), values.data(), 1, nullptr);
    }
  });
}

}  // namespace

void backward_on_cpu(const TensorView& grad_view, const MXTensor& b, const Shape& shape,
                     const MatmulGradients& out, const Context& context) {
  cpu::Call call(context);
  const GradRows grad{grad_view.dtype, Rows(call.input(grad_view, 1), grad_view.rank() - 1)};
  const Output out_a = out.a ? call.output(*out.a, 1) : Output{};
  const Output out_bias = out.bias ? call.output(*out.bias, 1) : Output{};
  if (out.a) multiply_by_weights(call, grad, b, shape, out_a.view);
  if (out.bias) sum_rows(call, grad, shape, out_bias.view);
  call.finish(out_a);
  call.finish(out_bias);
}

}  // namespace tilewright::mx
