#include "ops/mx/matmul/cpu/wave_products.h"

#include <utility>

#include "ops/mx/convert/cpu/stored_rows.h"
#include "ops/mx/experts/cpu/gate_kernels.h"

namespace tilewright::mx {
namespace {

/// The kernels add to whole granules of weight rows, of the gate and of up.
int64_t sums_of(const MatmulPlan& plan, int64_t cols) {
  return plan.sums_stride() * round_up(cols, 2 * MatmulPlan::col_granule);
}

/// Both as one matrix, if their rows alternate in memory. Taken apart, each would also bring the
/// other through the hardware's prefetcher.
std::optional<Weights> interleaved(const Weights& gate, const Weights& up) {
  const auto alternate = [](const std::uint8_t* first, int64_t stride, const std::uint8_t* second,
                            int64_t second_stride) {
    const int64_t distance =
        reinterpret_cast<std::intptr_t>(second) - reinterpret_cast<std::intptr_t>(first);
    return stride == second_stride && stride == 2 * distance;
  };
  if (!alternate(gate.data, gate.data_stride, up.data, up.data_stride) ||
      !alternate(gate.scale, gate.scale_stride, up.scale, up.scale_stride)) {
    return std::nullopt;
  }
  return Weights{gate.data, gate.data_stride / 2, gate.scale, gate.scale_stride / 2, 2 * gate.rows,
                 gate.depth};
}

}  // namespace

GroupMatrices::GroupMatrices(cpu::Call& call, const MXTensor& tensor,
                             const std::optional<TensorView>& biases)
    : rows(packed_rows(call, tensor)),
      n(tensor.data.shape[1]),
      k(logical_shape(tensor)[2]),
      bias(biases) {}

WaveProduct::WaveProduct(cpu::Call& call, std::span<const Wave> waves, const GroupMatrices& b,
                         bool a_fits_bfloat16, Precision precision,
                         const std::optional<Gating>& gating)
    : call_(call),
      waves_(waves),
      b_(b),
      gating_(gating),
      multiplier_(
          call.kernels<MatmulKernels>().multiplier(b.rows.format, a_fits_bfloat16, precision)) {
  const int64_t n = gating ? 2 * b.n : b.n;
  const auto words_of = [](const PackedActivations& a) { return a.panels() * a.panel_stride; };
  int64_t most_words = 0;
  int64_t most_sums = 0;
  int64_t most_cols = 0;
  int64_t workers = 0;
  for (const Wave& wave : waves) {
    Step& step = steps_.emplace_back();
    step.plan = make_grouped_plan(wave, n, b.k, b.rows.format,
                                  product_hardware(call, equivalent_bytes(wave, n, b.k)));
    int64_t words = 0;
    for (std::size_t band = 0; band < wave.bands.size(); ++band) {
      const MatmulPlan& plan = step.plan.bands[band];
      words += words_of(step.bands.emplace_back(
          packed_layout(plan, call.kernels<MatmulKernels>(), multiplier_, wave.bands[band].rows)));
      most_sums = std::max(most_sums, sums_of(plan, plan.tile_cols));
      most_cols = std::max(most_cols, plan.tile_cols);
    }
    most_words = std::max(most_words, words);
    workers = std::max(workers, step.plan.split.workers);
  }

  sums_ = call.worker_buffers<float>(most_sums, workers);
  rows_ = call.worker_buffers<float>(2 * most_cols, workers);
  Word* memory = call.scratch().take<Word>(most_words);
  for (Step& step : steps_) {
    for (Word* next = memory; PackedActivations& band : step.bands) {
      band.words = std::exchange(next, next + words_of(band));
    }
  }
}

void WaveProduct::run(std::size_t wave, const RowReader& a, const RowWriter& out) const {
  const Step& step = steps_[wave];
  pack_activations(call_, a, b_.k, step.bands);
  cpu::for_each_unit(step.plan.split, [&](int64_t worker, int64_t unit) {
    step.plan.for_each_tile(unit, [&](std::size_t band, Tile tile) {
      const auto [group, rows] = waves_[wave].bands[band];
      const Work work{step.plan.bands[band], step.bands[band], group, tile,
                      sums_[worker],         rows_[worker]};
      std::fill_n(work.sums, sums_of(work.plan, tile.cols.size()), 0.0F);
      const RowWriter tile_out = out.from(rows.begin + tile.rows.begin);
      gating_ ? gated_tile(work, *gating_, tile_out) : plain_tile(work, tile_out);
    });
  });
}

const float* WaveProduct::bias_of(const GroupMatrices& b, int64_t group, Range cols,
                                  float* memory) const {
  if (!b.bias) return nullptr;
  read_strided(call_, *b.bias, group, cols, memory);
  return memory;
}

void WaveProduct::plain_tile(const Work& work, const RowWriter& out) const {
  const auto [tokens, cols] = work.tile;
  const int64_t stride = work.plan.sums_stride();
  add_product(work.plan, multiplier_, work.a, tokens, b_.weights(work.group, cols), work.sums,
              stride);
  const float* bias = bias_of(b_, work.group, cols, work.rows);
  for (int64_t i = 0; i < tokens.size(); ++i) {
    call_.kernels<MatmulKernels>().store(out.part(i, cols), work.sums + i, stride, bias);
  }
}

// The tile's even columns are the gate's, and its odd ones up's.
void WaveProduct::gated_tile(const Work& work, const Gating& gating, const RowWriter& out) const {
  const Range tokens = work.tile.rows;
  const Range cols{work.tile.cols.begin / 2, work.tile.cols.end / 2};
  const int64_t stride = work.plan.sums_stride();
  const Weights gate = b_.weights(work.group, cols);
  const Weights up = gating.up.weights(work.group, cols);
  if (const std::optional<Weights> both = interleaved(gate, up)) {
    add_product(work.plan, multiplier_, work.a, tokens, *both, work.sums, stride);
  } else {
    add_product(work.plan, multiplier_, work.a, tokens, gate, work.sums, 2 * stride);
    add_product(work.plan, multiplier_, work.a, tokens, up, work.sums + stride, 2 * stride);
  }

  const auto store = call_.kernels<MatmulKernels>().store;
  float* gates = work.rows;
  float* ups = gates + cols.size();
  const float* gate_bias = bias_of(b_, work.group, cols, ups + cols.size());
  const float* up_bias = bias_of(gating.up, work.group, cols, ups + (2 * cols.size()));
  for (int64_t i = 0; i < tokens.size(); ++i) {
    store({DType::float32, gates, cols.size()}, work.sums + i, 2 * stride, gate_bias);
    store({DType::float32, ups, cols.size()}, work.sums + stride + i, 2 * stride, up_bias);
    call_.kernels<GateKernels>().activate(out.part(i, cols), gating.activation, gates, ups);
  }
}

WaveGradient::WaveGradient(cpu::Call& call, std::span<const Wave> waves, const GroupMatrices& like)
    : call_(call), waves_(waves) {
  int64_t most_floats = 0;
  int64_t workers = 0;
  for (const Wave& wave : waves) {
    const Hardware hardware = call.hardware(equivalent_bytes(wave, like.n, like.k));
    const auto& plan =
        plans_.emplace_back(make_grouped_backward_plan(wave, like.n, like.k, hardware));
    for (const BackwardPlan& band : plan.bands) {
      most_floats = std::max(most_floats, band.tile_floats());
    }
    workers = std::max(workers, plan.split.workers);
  }
  tiles_ = call.worker_buffers<float>(most_floats, workers);
}

void WaveGradient::run(std::size_t wave, std::initializer_list<Term> terms,
                       const RowWriter& out) const {
  const WavePlan<BackwardPlan>& plan = plans_[wave];
  cpu::for_each_unit(plan.split, [&](int64_t worker, int64_t unit) {
    plan.for_each_tile(unit, [&](std::size_t band, Tile tile) {
      const auto [group, rows] = waves_[wave].bands[band];
      GradientTile sums(call_, plan.bands[band], tile, tiles_[worker]);
      for (const Term& term : terms) {
        sums.add(term.grad.from(rows.begin), term.b.rows, group * term.b.n);
      }
      sums.store(out.from(rows.begin));
    });
  });
}

}  // namespace tilewright::mx
