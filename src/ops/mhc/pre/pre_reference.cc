// The specification of mhc_pre and of its backward pass.
#include <algorithm>

#include "ops/mhc/pre/pre_backward.h"
#include "ops/mhc/sinkhorn/reference_sinkhorn.h"

namespace tilewright::mhc {
namespace {

void operator+=(Sum& sum, const Sum& more) {
  sum = {sum.value + more.value, sum.magnitude + more.magnitude};
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// An absent tensor is zeros.
Array<double> doubles_or_zeros(const std::optional<TensorView>& view, int64_t count) {
  return view ? to_doubles(*view) : Array<double>(count);
}

/// A coefficient's relative error grows with its logits' absolute error, so its magnitude includes
/// theirs.
Sum coefficient(double value, double logit_magnitude) {
  return {value, value * (1 + logit_magnitude)};
}

}  // namespace

PreReference reference(const PreInputs& inputs) {
  const PreShape shape = inputs.shape();
  const int64_t n = shape.streams;
  const int64_t flat = n * shape.width;
  const int64_t mixed_tokens = shape.is_head() ? 0 : shape.tokens;
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> weight = to_doubles(inputs.parameters.weight);
  const Array<double> scale = to_doubles(inputs.parameters.scale);
  const Array<double> bias = to_doubles(inputs.parameters.bias);

  PreReference out{Array<Sum>(shape.tokens * shape.width), Array<Sum>(shape.tokens * n),
                   Array<Sum>(mixed_tokens * n), Array<Sum>(mixed_tokens * n * n),
                   Array<Sum>(shape.tokens * (shape.mixes + 1))};
  for (int64_t t = 0; t < shape.tokens; ++t) {
    double mean_square = 0;
    for (int64_t k = 0; k < flat; ++k) {
      mean_square += x[(t * flat) + k] * x[(t * flat) + k] / static_cast<double>(flat);
    }
    const double factor = 1 / std::sqrt(mean_square + inputs.options.norm_eps);

    Sum* m = &out.projection[t * (shape.mixes + 1)];
    m[shape.mixes].add(factor);
    double logits[max_mixes] = {};
    double spread = 0;
    for (int64_t r = 0; r < shape.mixes; ++r) {
      for (int64_t k = 0; k < flat; ++k)
        m[r].add(weight[(r * flat) + k] * x[(t * flat) + k] * factor);
      Sum logit = m[r].times(scale[shape.scale_of(r)]);
      logit.add(bias[r]);
      logits[r] = logit.value;
      spread = std::max(spread, logit.magnitude);
    }

    for (int64_t j = 0; j < n; ++j) {
      const Sum h_pre = coefficient(sigmoid(logits[j]) + inputs.options.eps, spread);
      out.h_pre[(t * n) + j] = h_pre;
      for (int64_t d = 0; d < shape.width; ++d) {
        out.h_in[(t * shape.width) + d] += h_pre.times(x[(t * flat) + (j * shape.width) + d]);
      }
    }
    if (shape.is_head()) continue;
    for (int64_t i = 0; i < n; ++i) {
      out.h_post[(t * n) + i] = coefficient(2 * sigmoid(logits[n + i]), spread);
    }
    const ReferenceSinkhorn sinkhorn(logits + (2 * n), n, inputs.options);
    for (int64_t k = 0; k < n * n; ++k) {
      out.h_res[(t * n * n) + k] = coefficient(sinkhorn.result(k), spread);
    }
  }
  return out;
}

PreGradients backward_reference(const PreBackwardInputs& inputs) {
  const PreInputs& forward = inputs.forward;
  const PreShape shape = forward.shape();
  const int64_t n = shape.streams;
  const int64_t flat = n * shape.width;
  const Array<double> x = to_doubles(forward.x);
  const Array<double> weight = to_doubles(forward.parameters.weight);
  const Array<double> scale = to_doubles(forward.parameters.scale);
  const Array<double> bias = to_doubles(forward.parameters.bias);
  const Array<double> projection = to_doubles(inputs.projection);
  const Array<double> grad_x = doubles_or_zeros(inputs.grad.x, x.size());
  const Array<double> grad_h_in = doubles_or_zeros(inputs.grad.h_in, shape.tokens * shape.width);
  const Array<double> grad_h_pre = doubles_or_zeros(inputs.grad.h_pre, shape.tokens * n);
  const Array<double> grad_h_post = doubles_or_zeros(inputs.grad.h_post, shape.tokens * n);
  const Array<double> grad_h_res = doubles_or_zeros(inputs.grad.h_res, shape.tokens * n * n);

  PreGradients out{Array<Sum>(x.size()), Array<Sum>(weight.size()), Array<Sum>(scale.size()),
                   Array<Sum>(bias.size())};
  for (int64_t t = 0; t < shape.tokens; ++t) {
    const double* m = &projection[t * (shape.mixes + 1)];
    const double factor = m[shape.mixes];
    double logits[max_mixes] = {};
    for (int64_t r = 0; r < shape.mixes; ++r)
      logits[r] = (scale[shape.scale_of(r)] * m[r]) + bias[r];

    Sum logit_gradients[max_mixes];
    for (int64_t j = 0; j < n; ++j) {
      const double gate = sigmoid(logits[j]);
      Sum h_pre;
      h_pre.add(grad_h_pre[(t * n) + j]);
      for (int64_t d = 0; d < shape.width; ++d) {
        const int64_t element = (t * flat) + (j * shape.width) + d;
        const double g = grad_h_in[(t * shape.width) + d];
        h_pre.add(x[element] * g);
        out.x[element].add(grad_x[element]);
        out.x[element].add((gate + forward.options.eps) * g);
      }
      logit_gradients[j] = h_pre.times(gate * sigmoid(-logits[j]));
    }
    if (!shape.is_head()) {
      for (int64_t i = 0; i < n; ++i) {
        logit_gradients[n + i].add(grad_h_post[(t * n) + i] * 2 * sigmoid(logits[n + i]) *
                                   sigmoid(-logits[n + i]));
      }
      ReferenceSinkhorn(logits + (2 * n), n, forward.options)
          .backward(&grad_h_res[t * n * n], logit_gradients + (2 * n));
    }

    for (int64_t r = 0; r < shape.mixes; ++r) {
      out.bias[r] += logit_gradients[r];
      out.scale[shape.scale_of(r)] += logit_gradients[r].times(m[r]);
      const Sum dm = logit_gradients[r].times(scale[shape.scale_of(r)]);
      for (int64_t k = 0; k < flat; ++k) {
        const double normalised = x[(t * flat) + k] * factor;
        out.weight[(r * flat) + k] += dm.times(normalised);
        out.x[(t * flat) + k] += dm.times(factor * weight[(r * flat) + k]);
        out.x[(t * flat) + k] += dm.times(-factor * m[r] * normalised / static_cast<double>(flat));
      }
    }
  }
  return out;
}

}  // namespace tilewright::mhc
