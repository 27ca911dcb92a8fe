// Carries out mhc_pre_backward on the CPU.
#include "ops/mhc/pre/pre_backward.h"

#include <algorithm>
#include <utility>

#include "cpu/call.h"
#include "ops/mhc/pre/cpu/coefficient_kernels.h"
#include "ops/mhc/pre/cpu/pre_amx_kernels.h"
#include "ops/mhc/pre/dot_range.h"
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

namespace tilewright::mhc {

using namespace on_cpu;

namespace {

float element(const TensorView& vector, int64_t index) {
  return read<float>(static_cast<const float*>(vector.data) + index);
}

/// Works in two phases. The first shares out tokens, and carries their gradients back as far as the
/// projection m. The second shares out slices of columns, so that a worker's slice of the weight
/// and of its gradient stay in the cache.
class PreBackwardRun {
 public:
  PreBackwardRun(cpu::Call& call, const PreBackwardInputs& inputs, const MhcPreGradients& out)
      : call_(call),
        options_(inputs.forward.options),
        shape_(inputs.forward.shape()),
        axes_(inputs.forward.token_axes()),
        staged_(call, inputs, out),
        hardware_(call.hardware(byte_count(staged_.parameters.weight) +
                                (element_count(staged_.x) * (shape_.mixes + 8) / 2))),
        amx_(amx_kernels_for<AmxPreBackwardKernels>(shape_)),
        plan_(amx_ != nullptr ? make_amx_pre_backward_plan(shape_, hardware_)
                              : make_pre_backward_plan(shape_, hardware_)),
        by_tokens_(shape_.tokens, hardware_.workers) {}

  void run() {
    Scratch& scratch = call_.scratch();
    const int64_t padded_tokens = round_up(shape_.tokens, panel_tokens);
    const bool sums_parts = plan_.parts > 1 && staged_.out_weight.data != nullptr;
    terms_ = scratch.take<TokenTerms>(shape_.tokens);
    logit_gradients_ = scratch.take<double>(shape_.tokens, shape_.mixes);
    mix_gradients_ = scratch.take<float>(padded_tokens, plan_.padded_mixes);
    if (sums_parts) part_sums_ = scratch.take<float>(plan_.parts, shape_.mixes * flat());
    const auto divisors = call_.worker_buffers<float>(
        SinkhornBlock{max_block, shape_.streams, options_}.divisor_count(), by_tokens_.workers);
    if (amx_ != nullptr) {
      amx_buffers_ = scratch.take<AmxPreBackwardBuffer>(plan_.split.workers);
    } else {
      buffers_ = call_.worker_buffers<float>(plan_.tile_floats(), plan_.split.workers);
    }

    std::fill_n(mix_gradients_, padded_tokens * plan_.padded_mixes, 0.0F);
    cpu::parallel_for(by_tokens_.workers, [&](int64_t worker) {
      const Range share = by_tokens_.share(worker);
      for (int64_t first = share.begin; first < share.end; first += max_block) {
        reach_projection({first, std::min(first + max_block, share.end)}, divisors[worker]);
      }
    });
    const PreBackwardOperands operands = column_operands();
    cpu::parallel_for(plan_.split.workers, [&](int64_t worker) {
      const Range share = plan_.split.share(worker);
      for (int64_t unit = share.begin; unit < share.end; ++unit) {
        spread(operands, column_unit(unit), worker);
      }
    });
    if (sums_parts) sum_parts();
    sum_scale_and_bias();
  }

 private:
  int64_t flat() const { return shape_.streams * shape_.width; }

  /// Computes the dot product of each stream with grad.h_in, which is what grad.h_in adds to the
  /// gradient of h_pre. If float32 overflows or underflows, we repeat it in float64.
  void dot_streams(int64_t token, double* dots) const {
    const void* grad = grad_h_in_.rows.at<void>(token);
    call_.kernels<ReduceKernels>().dots(x_.at(token), grad, dots);
    const auto factor = read<float>(projection_.rows.at<float>(token) + shape_.mixes);
    const auto is_lost = [&](double dot) { return needs_float64(dot, factor); };
    if (std::none_of(dots, dots + shape_.streams, is_lost)) return;
    call_.kernels<PreBackwardKernels>().wide_dots(x_.at(token), grad, dots);
  }

  /// The first phase, for up to `max_block` tokens.
  void reach_projection(Range tokens, float* divisors) const {
    const int64_t n = shape_.streams;
    const int64_t mixes = shape_.mixes;
    const auto& kernels = call_.kernels<SinkhornKernels>();
    PerToken grad[max_mixes];
    kernels.read(grad_h_pre_, tokens, grad);
    kernels.read(grad_h_post_, tokens, grad + n);
    kernels.read(grad_h_res_, tokens, grad + (2 * n));
    // The gradient of h_pre grows with x and can exceed float32's range, even though the
    // normalisation removes that growth from the gradient of x. We therefore keep it in float64,
    // and pass ones to the kernel, which then returns only the gates' slopes.
    double to_h_pre[max_block][max_streams] = {};
    for (int64_t t = 0; t < tokens.size(); ++t) {
      if (grad_h_in_.present) dot_streams(tokens.begin + t, to_h_pre[t]);
      for (int64_t j = 0; j < n; ++j) to_h_pre[t][j] += std::exchange(grad[j].of[t], 1.0F);
    }

    PerToken values[max_mixes + 1];
    kernels.read(projection_, tokens, values);
    const SinkhornBlock block{tokens.size(), n, options_};
    call_.kernels<CoefficientKernels>().gates_backward(block, staged_.parameters, values, grad);
    if (!shape_.is_head())
      kernels.sinkhorn_backward(block, values + (2 * n), grad + (2 * n), divisors);

    for (int64_t t = 0; t < tokens.size(); ++t) {
      const int64_t token = tokens.begin + t;
      const float* m = projection_.rows.at<float>(token);
      const double factor = values[mixes].of[t];
      double along = 0;
      for (int64_t r = 0; r < mixes; ++r) {
        const double to_logit = grad[r].of[t] * (r < n ? to_h_pre[t][r] : 1);
        const double dm = to_logit * element(staged_.parameters.scale, shape_.scale_of(r));
        along += dm * read<float>(m + r);
        logit_gradients_[(token * mixes) + r] = to_logit;
        mix_gradients_[(token * plan_.padded_mixes) + r] = static_cast<float>(factor * dm);
      }
      TokenTerms& terms = terms_[token];
      for (int64_t j = 0; j < n; ++j) terms.h_pre[j] = values[j].of[t];
      terms.factor = values[mixes].of[t];
      terms.pull = static_cast<float>(factor * along / static_cast<double>(flat()));
    }
  }

  PreBackwardOperands column_operands() const {
    const MutableTensorView& out_x = staged_.out_x;
    return {
        .dtype = out_x.dtype,
        .shape = shape_,
        .plan = plan_,
        .terms = terms_,
        .mix_gradients = mix_gradients_,
        .weight = static_cast<const float*>(staged_.parameters.weight.data),
        .weight_stride = staged_.parameters.weight.strides[0],
        .x = {staged_.x, axes_},
        .grad_x = {staged_.grad_x, axes_},
        .grad_h_in = grad_h_in_.rows,
        .out_x = {out_x, axes_},
        .x_stride = staged_.x.strides[axes_],
        .grad_x_stride = staged_.grad_x.strides[axes_],
        .out_x_stride = out_x.strides[axes_],
        .streaming = call_.should_stream(staged_.out_x, cpu::Stores::row_by_row,
                                         {staged_.x.data, staged_.grad_x.data}),
    };
  }

  // Neighbouring units differ in their stream, because all streams read the same slice of
  // grad.h_in.
  PreBackwardUnit column_unit(int64_t unit) const {
    const int64_t slice = unit / shape_.streams % plan_.slices;
    const int64_t part = unit / shape_.streams / plan_.slices;
    const int64_t stream = unit % shape_.streams;
    const Tile tile{nth_part(part, plan_.part, shape_.tokens),
                    nth_part(slice, plan_.slice, shape_.width)};
    if (part_sums_ != nullptr) {
      return {stream, tile, part_sums_ + (part * shape_.mixes * flat()), flat()};
    }
    const MutableTensorView& out = staged_.out_weight;
    return {stream, tile, static_cast<float*>(out.data), out.strides[0]};
  }

  void spread(const PreBackwardOperands& operands, PreBackwardUnit unit, int64_t worker) const {
    if (amx_ != nullptr) return amx_->spread(operands, unit, amx_buffers_ + worker);
    call_.kernels<PreBackwardKernels>().spread(operands, unit, buffers_[worker]);
  }

  /// Adds the parts' float32 gradients of the weight, in order and in float64.
  void sum_parts() const {
    constexpr int64_t strip = 256;
    const int64_t strips = ceil_div(flat(), strip);
    const Split split(shape_.mixes * strips, hardware_.workers);
    const MutableRows out(staged_.out_weight, 1);
    cpu::parallel_for(split.workers, [&](int64_t worker) {
      const Range share = split.share(worker);
      for (int64_t unit = share.begin; unit < share.end; ++unit) {
        const int64_t r = unit / strips;
        const Range cols = nth_part(unit % strips, strip, flat());
        double sums[strip] = {};
        for (int64_t part = 0; part < plan_.parts; ++part) {
          const float* row = part_sums_ + (((part * shape_.mixes) + r) * flat()) + cols.begin;
          for (int64_t k = 0; k < cols.size(); ++k) sums[k] += row[k];
        }
        float* row = out.at<float>(r) + cols.begin;
        for (int64_t k = 0; k < cols.size(); ++k) write(row + k, static_cast<float>(sums[k]));
      }
    });
  }

  void sum_scale_and_bias() const {
    double biases[max_mixes] = {};
    double products[max_mixes] = {};
    for (int64_t t = 0; t < shape_.tokens; ++t) {
      const float* m = projection_.rows.at<float>(t);
      for (int64_t r = 0; r < shape_.mixes; ++r) {
        const double grad = logit_gradients_[(t * shape_.mixes) + r];
        biases[r] += grad;
        products[r] += grad * read<float>(m + r);
      }
    }
    double scales[3] = {};
    for (int64_t r = 0; r < shape_.mixes; ++r) scales[shape_.scale_of(r)] += products[r];
    for (const auto& [out, sums] :
         {std::pair{staged_.out_scale, +scales}, {staged_.out_bias, biases}}) {
      for (int64_t k = 0; k < out.shape[0]; ++k) {
        write(static_cast<float*>(out.data) + k, static_cast<float>(sums[k]));
      }
    }
  }

  cpu::Call& call_;
  MhcOptions options_;
  PreShape shape_;
  int axes_;
  StagedPreBackward staged_;
  Hardware hardware_;
  const AmxPreBackwardKernels* amx_;  ///< Null if the vector kernels are used.
  PreBackwardPlan plan_;
  Split by_tokens_;
  StreamsByToken x_{staged_.x};
  Table projection_{staged_.projection, axes_, shape_.mixes + 1};
  Table grad_h_in_{staged_.grad_h_in, axes_, shape_.width};
  Table grad_h_pre_{staged_.grad_h_pre, axes_, shape_.streams};
  Table grad_h_post_{staged_.grad_h_post, axes_, shape_.streams};
  Table grad_h_res_{staged_.grad_h_res, axes_, shape_.streams * shape_.streams};
  TokenTerms* terms_ = nullptr;
  double* logit_gradients_ = nullptr;
  float* mix_gradients_ = nullptr;
  float* part_sums_ = nullptr;
  cpu::WorkerBuffers<float> buffers_{};
  AmxPreBackwardBuffer* amx_buffers_ = nullptr;
};

}  // namespace

void run_backward(cpu::Call& call, const PreBackwardInputs& inputs, const MhcPreGradients& out) {
  PreBackwardRun(call, inputs, out).run();
}

}  // namespace tilewright::mhc
