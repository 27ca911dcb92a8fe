// The specification of everything before a sublayer.
#include <algorithm>

#include "ops/mhc/pre/pre_backward.h"
#include "ops/mhc/reduce/reduce.h"

namespace tilewright::mhc {
namespace {

using Matrix = std::array<std::array<double, max_streams>, max_streams>;

void operator+=(Sum& sum, const Sum& more) {
  sum = {sum.value + more.value, sum.magnitude + more.magnitude};
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// An absent tensor is zeros.
Array<double> doubles_or_zeros(const std::optional<TensorView>& view, int64_t count) {
  return view ? to_doubles(*view) : Array<double>(count);
}

/// One token's iterations. Steps alternate between columns and rows, starting and ending with
/// columns.
class Sinkhorn {
 public:
  Sinkhorn(const double* logits, int64_t n, const MhcOptions& options) : n_(n), eps_(options.eps) {
    Matrix matrix{};
    for (int64_t j = 0; j < n; ++j) {
      const double* row = logits + (j * n);
      const double top = *std::max_element(row, row + n);
      double sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += std::exp(row[i] - top);
      for (int64_t i = 0; i < n; ++i) {
        softmax_[j][i] = std::exp(row[i] - top) / sum;
        matrix[j][i] = softmax_[j][i] + eps_;
      }
    }
    states_.push_back(matrix);
    for (int step = 0; step < (2 * options.iters) - 1; ++step) {
      for (int64_t line = 0; line < n; ++line) {
        const double by = divisor(step, line);
        for (int64_t k = 0; k < n; ++k) at(matrix, step, line, k) /= by;
      }
      states_.push_back(matrix);
    }
  }

  double result(int64_t entry) const { return states_.back()[entry / n_][entry % n_]; }

  /// Terms of both signs cancel here, so each magnitude is that of all of `grad`.
  void backward(const double* grad, Sum* logits) const {
    Matrix matrix{};
    double magnitude = 0;
    for (int64_t entry = 0; entry < n_ * n_; ++entry) {
      matrix[entry / n_][entry % n_] = grad[entry];
      magnitude += std::abs(grad[entry]);
    }
    for (int step = static_cast<int>(states_.size()) - 2; step >= 0; --step) {
      for (int64_t line = 0; line < n_; ++line) {
        double dot = 0;
        for (int64_t k = 0; k < n_; ++k) {
          dot += at(matrix, step, line, k) * at(states_[step + 1], step, line, k);
        }
        for (int64_t k = 0; k < n_; ++k) {
          at(matrix, step, line, k) = (at(matrix, step, line, k) - dot) / divisor(step, line);
        }
      }
    }
    for (int64_t j = 0; j < n_; ++j) {
      double dot = 0;
      for (int64_t i = 0; i < n_; ++i) dot += matrix[j][i] * softmax_[j][i];
      for (int64_t i = 0; i < n_; ++i) {
        logits[(j * n_) + i] = {softmax_[j][i] * (matrix[j][i] - dot), magnitude};
      }
    }
  }

 private:
  template <class M>
  static auto at(M& matrix, int step, int64_t line, int64_t k) -> decltype(matrix[0][0]) {
    return step % 2 == 0 ? matrix[k][line] : matrix[line][k];
  }

  double divisor(int step, int64_t line) const {
    double sum = eps_;
    for (int64_t k = 0; k < n_; ++k) sum += at(states_[step], step, line, k);
    return sum;
  }

  int64_t n_;
  double eps_;
  Matrix softmax_{};
  std::vector<Matrix> states_;  ///< Before each step, and after the last.
};

/// A function of logits is uncertain by as much as they are, relative to its value.
Sum coefficient(double value, double logit_magnitude) {
  return {value, value * (1 + logit_magnitude)};
}

}  // namespace

Array<Sum> reference(const SinkhornJob& job) {
  const auto [tokens, n, width] = shape_of(job.logits);
  const Array<double> logits = to_doubles(job.logits);
  const Array<double> grad = doubles_or_zeros(job.grad, 0);
  Array<Sum> out(logits.size());
  for (int64_t first = 0; first < logits.size(); first += n * n) {
    const Sinkhorn sinkhorn(&logits[first], n, job.options);
    if (job.grad) {
      sinkhorn.backward(&grad[first], &out[first]);
    } else {
      for (int64_t k = 0; k < n * n; ++k) out[first + k] = coefficient(sinkhorn.result(k), 0);
    }
  }
  return out;
}

Array<Sum> reference(const ReduceInputs& inputs) {
  const auto [tokens, n, width] = shape_of(inputs.x);
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_pre = to_doubles(inputs.h_pre);
  Array<Sum> out(tokens * width);
  for (int64_t stream = 0; stream < tokens * n; ++stream) {
    for (int64_t d = 0; d < width; ++d) {
      out[(stream / n * width) + d].add(h_pre[stream] * x[(stream * width) + d]);
    }
  }
  return out;
}

ReduceGradients backward_reference(const TensorView& grad_view, const ReduceInputs& inputs) {
  const auto [tokens, n, width] = shape_of(inputs.x);
  const Array<double> grad = to_doubles(grad_view);
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_pre = to_doubles(inputs.h_pre);
  ReduceGradients out{Array<Sum>(x.size()), Array<Sum>(h_pre.size())};
  for (int64_t stream = 0; stream < tokens * n; ++stream) {
    for (int64_t d = 0; d < width; ++d) {
      const double g = grad[(stream / n * width) + d];
      out.x[(stream * width) + d].add(h_pre[stream] * g);
      out.h_pre[stream].add(x[(stream * width) + d] * g);
    }
  }
  return out;
}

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
    const Sinkhorn sinkhorn(logits + (2 * n), n, inputs.options);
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
      Sinkhorn(logits + (2 * n), n, forward.options)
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
