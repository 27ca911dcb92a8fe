// Runs an engine over the whole depth of one tile, and hands the sums over row by row.
#include "ops/mx/matmul/cpu/tile_worker.h"

#include <array>
#include <cmath>

namespace tilewright::mx::on_cpu {
namespace {

/// Transposed sums are turned back into rows in batches of this size, which fit the L1 cache.
constexpr int64_t rows_at_once = 16;

/// Returns the two matrices as one if their rows alternate in memory, as gpt-oss's gate and up do.
/// If we read them separately, the hardware prefetcher would fetch both during each read.
std::optional<StoredMatrix> interleaved(const StoredMatrix& even, const StoredMatrix& odd) {
  const auto alternate = [](const std::uint8_t* first, int64_t stride, const std::uint8_t* second,
                            int64_t second_stride) {
    const int64_t distance =
        reinterpret_cast<std::intptr_t>(second) - reinterpret_cast<std::intptr_t>(first);
    return stride == second_stride && stride == 2 * distance;
  };
  if (!alternate(even.data, even.data_stride, odd.data, odd.data_stride) ||
      !alternate(even.scale, even.scale_stride, odd.scale, odd.scale_stride)) {
    return std::nullopt;
  }
  return StoredMatrix{even.data,     even.data_stride / 2, even.scale, even.scale_stride / 2,
                      2 * even.rows, even.length};
}

}  // namespace

TileWorker::Layout::Layout(const MatmulPlan& plan)
    : leading_sums(round_up(plan.sums_floats(), 16)),
      rows(leading_sums * (plan.geometry.terms > 1 ? 2 : 1)),
      columns(rows + (rows_at_once * plan.tile_cols)),
      decoded(round_up(columns + (2 * plan.tile_cols), 16)),
      end(decoded + (plan.decoded_bytes() / bytes_of<float>)) {}

int64_t TileWorker::floats_for(const MatmulPlan& plan) { return Layout(plan).end; }

TileWorker::TileWorker(const cpu::Call& call, const Operands& operands, const PackedBand& a,
                       const MatmulPlan& plan, Tile tile, float* memory)
    : call_(call),
      operands_(operands),
      a_(a),
      plan_(plan),
      rows_(tile.rows),
      cols_{tile.cols.begin / operands.count(), tile.cols.end / operands.count()},
      sums_(memory),
      layout_(plan) {}

void TileWorker::run(const RowSink& sink) const {
  multiply(sums_, plan_.geometry.terms);
  if (plan_.geometry.terms > 1) restore_infinities();
  hand_over(sink);
}

// With a paired matrix, transposed lines of sums alternate between the two matrices. Otherwise each
// matrix has half of every line.
void TileWorker::multiply(float* sums, int used_terms) const {
  const int64_t k = plan_.shape.k;
  const int64_t stride = plan_.sums_stride();
  if (k == 0) std::fill_n(sums, plan_.sums_floats(), 0.0F);
  for (int64_t part = 0; part * plan_.depth < k; ++part) {
    const Range depth = nth_part(part, plan_.depth, k);
    const auto weights_of = [&](const Matrices& b) {
      return operands_.direction == Direction::forward ? b.part(a_.band.group, cols_, depth)
                                                       : b.part(a_.band.group, depth, cols_);
    };
    const auto run_engine = [&](const StoredMatrix& weights, float* first, int64_t first_stride) {
      a_.engine.multiply({.weights = weights,
                          .activations = a_.at(rows_.begin, depth.begin),
                          .panel_stride = a_.panel_stride(),
                          .tokens = rows_.size(),
                          .terms = plan_.geometry.terms,
                          .used_terms = used_terms,
                          .sums = first,
                          .sums_stride = first_stride,
                          .adds = part > 0,
                          .is_last = depth.end == k,
                          .decoded = reinterpret_cast<Word*>(sums_ + layout_.decoded)});
    };
    const StoredMatrix weights = weights_of(operands_.b);
    if (operands_.paired == nullptr) {
      run_engine(weights, sums, stride);
    } else if (!plan_.geometry.transposed) {
      run_engine(weights, sums, stride);
      run_engine(weights_of(*operands_.paired), sums + (plan_.tile_cols / 2), stride);
    } else if (const auto both = interleaved(weights, weights_of(*operands_.paired))) {
      run_engine(*both, sums, stride);
    } else {
      run_engine(weights, sums, 2 * stride);
      run_engine(weights_of(*operands_.paired), sums + stride, 2 * stride);
    }
  }
}

// An activation's later terms are often zero, and zero times an infinite weight is NaN where the
// true product is infinite. So a tile with a NaN is multiplied again by the first terms alone, and
// an infinity found that way replaces the NaN.
void TileWorker::restore_infinities() const {
  const int64_t cols = cols_.size() * operands_.count();
  const int64_t lines = plan_.geometry.transposed ? cols : rows_.size();
  const int64_t length = plan_.geometry.transposed ? rows_.size() : cols;
  const auto for_each_sum = [&, stride = plan_.sums_stride()](auto visit) {
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t at = line * stride; at < (line * stride) + length; ++at) visit(at);
    }
  };
  int nans = 0;
  for_each_sum([&](int64_t at) { nans |= static_cast<int>(std::isnan(sums_[at])); });
  if (nans == 0) return;

  float* leading = sums_ + layout_.leading_sums;
  multiply(leading, 1);
  for_each_sum([&](int64_t at) {
    if (std::isnan(sums_[at]) && std::isinf(leading[at])) sums_[at] = leading[at];
  });
}

/// Returns the tensor scales that multiply the tile's columns, or null if there are none to apply.
/// An empty sum must stay zero even if a tensor scale is NaN, so it gets none.
const float* TileWorker::factors(const Matrices& b, float* memory) const {
  const int64_t group = a_.band.group;
  if (plan_.shape.k == 0 || operands_.scales_activations) return nullptr;
  if (operands_.direction == Direction::forward) return b.tensor_scales(group, cols_, memory);
  if (b.tensor_scales(group, {0, 1}, memory) == nullptr) return nullptr;
  std::fill_n(memory + 1, cols_.size() - 1, memory[0]);
  return memory;
}

void TileWorker::hand_over(const RowSink& sink) const {
  const int64_t count = operands_.count();
  const int64_t stride = plan_.sums_stride();
  const int64_t width = cols_.size();
  const int64_t first_row = a_.band.rows.begin + rows_.begin;
  float* columns = sums_ + layout_.columns;
  const bool forward = operands_.direction == Direction::forward;
  const auto factors_and_bias = [&](const Matrices& b, float* memory) -> RowSums {
    return {nullptr, factors(b, memory),
            forward ? b.bias(a_.band.group, cols_, memory + width) : nullptr};
  };
  std::array<RowSums, 2> both{factors_and_bias(operands_.b, columns)};
  if (operands_.paired != nullptr)
    both[1] = factors_and_bias(*operands_.paired, columns + (2 * width));
  const std::span<RowSums> parts(both.data(), static_cast<std::size_t>(count));

  for (int64_t batch = 0; batch * rows_at_once < rows_.size(); ++batch) {
    const Range rows = nth_part(batch, rows_at_once, rows_.size());
    const bool transposed = plan_.geometry.transposed;
    float* first = transposed ? sums_ + layout_.rows : sums_ + (rows.begin * stride);
    const int64_t row_stride = transposed ? count * width : stride;
    for (int64_t matrix = 0; transposed && matrix < count; ++matrix) {
      call_.kernels<RowKernels>().transpose({sums_ + (matrix * stride) + rows.begin, count * stride,
                                             width, rows.size(), first + (matrix * width),
                                             row_stride});
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, first += row_stride) {
      both[0].sums = first;
      both[1].sums = first + (transposed ? width : plan_.tile_cols / count);
      sink(first_row + row, cols_, parts);
    }
  }
}

}  // namespace tilewright::mx::on_cpu
