#include "ops/mx/matmul/cpu/tiles.h"

#include "ops/mx/matmul/cpu/backward_kernels.h"

namespace tilewright::mx {
namespace {

/// A tile's pieces of the weights' rows are too short for the hardware to prefetch.
void prefetch(const PackedRow& row, int64_t length) {
  __builtin_prefetch(row.scale);
  const int64_t bytes = data_bytes(row.format, length);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row.data + at);
  __builtin_prefetch(row.data + bytes - 1);
}

}  // namespace

Weights weights_of(const PackedRows& b, Range rows, int64_t k) {
  const PackedRow first = b.at(rows.begin, 0);
  return {first.data,  b.data.offsets().stride(),
          first.scale, b.scale.offsets().stride(),
          rows.size(), k};
}

void add_product(const MatmulPlan& plan, const Multiplier& multiplier, const PackedActivations& a,
                 Range tokens, const Weights& weights, float* sums, int64_t sums_stride) {
  for (int64_t k = 0; k < weights.depth; k += plan.depth) {
    Weights part = weights;
    part.data += data_bytes(multiplier.format, k);
    part.scale += k / block_size;
    part.depth = std::min(plan.depth, weights.depth - k);
    a.path->multiply(part, a.at(tokens.begin, k), a.panel_stride, tokens.size(), sums, sums_stride);
  }
}

GradientTile::GradientTile(const cpu::Call& call, const BackwardPlan& plan, Tile tile,
                           float* memory)
    : call_(call),
      plan_(plan),
      tile_(tile),
      weights_(memory),
      sums_(weights_ + (BackwardPlan::depth * plan.stride())),
      grads_(sums_ + (plan.tile_rows * plan.stride())) {
  // A last, partial pack reads past the columns.
  if (tile.cols.size() % block_size != 0) std::fill(weights_, sums_, 0.0F);
  std::fill_n(sums_, tile.rows.size() * plan.stride(), 0.0F);
}

void GradientTile::add(const RowReader& grad, const PackedRows& b, int64_t first_row) {
  constexpr int64_t grad_stride = BackwardPlan::grad_stride;
  constexpr int64_t rows_ahead = 8;
  const auto dequantize = call_.kernels<DequantizeKernels>().dequantize;
  const auto [tokens, cols] = tile_;
  const int64_t stride = plan_.stride();
  for (int64_t step = 0; step * BackwardPlan::depth < plan_.shape.n; ++step) {
    const Range ns = nth_part(step, BackwardPlan::depth, plan_.shape.n);
    for (int64_t n = ns.begin; n < ns.end; ++n) {
      if (n + rows_ahead < plan_.shape.n) {
        prefetch(b.at(first_row + n + rows_ahead, cols.begin), cols.size());
      }
      dequantize({DType::float32, weights_ + ((n - ns.begin) * stride), cols.size()},
                 b.at(first_row + n, cols.begin));
    }
    for (int64_t i = 0; i < tokens.size(); ++i) {
      grad.read(tokens.begin + i, ns, grads_ + (i * grad_stride));
    }
    call_.kernels<BackwardKernels>().multiply(
        {grads_, grad_stride, weights_, sums_, stride, tokens.size(), cols.size(), ns.size()});
  }
}

void GradientTile::store(const RowWriter& out) const {
  for (int64_t i = 0; i < tile_.rows.size(); ++i) {
    call_.kernels<MatmulKernels>().store(out.part(tile_.rows.begin + i, tile_.cols),
                                         sums_ + (i * plan_.stride()), 1, nullptr);
  }
}

}  // namespace tilewright::mx
