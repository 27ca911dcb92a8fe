// The scalar float64 references that specify the scatter operators and their gradients.
#include <algorithm>
#include <functional>
#include <numeric>

#include "ops/scatter/grouping.h"

namespace tilewright::scatter {
namespace {

/// The elements of `src` that reduce to one element of the result: their row-major positions, in
/// increasing order, and their values.
struct Segment {
  std::vector<int64_t> members;
  std::vector<double> values;
};

struct Segments {
  int64_t length;
  int64_t inner;
  Array<Segment> all;

  int64_t row_of(int64_t member) const { return member / inner % length; }
};

Segments segments_of(const TensorView& src_view, const TensorView& index_view, int dim,
                     const auto& count_along) {
  const int axis = dim < 0 ? dim + src_view.rank() : dim;
  const int64_t count = count_along(axis);
  const Array<double> src = to_doubles(src_view);
  const Array<double> index = to_doubles(broadcast_index(index_view, src_view.shape, axis));
  Segments found{src_view.shape[axis], product(slice(src_view.shape, axis + 1, src_view.rank())),
                 Array<Segment>(product(without(src_view.shape, axis)) * count)};
  for (int64_t i = 0; i < src.size(); ++i) {
    const int64_t slice = (i / found.inner / found.length * count) + static_cast<int64_t>(index[i]);
    Segment& segment = found.all[(slice * found.inner) + (i % found.inner)];
    segment.members.push_back(i);
    segment.values.push_back(src[i]);
  }
  return found;
}

Sum sum_of(const std::vector<double>& values, const auto& term) {
  Sum sum;
  for (const double value : values) sum.add(term(value));
  return sum;
}

double count_of(const std::vector<double>& values, bool less_one = false) {
  return std::max(static_cast<double>(values.size()) - (less_one ? 1 : 0), 1.0);
}

double mean_of(const std::vector<double>& values) {
  return sum_of(values, std::identity{}).value / count_of(values);
}

/// The position of the first NaN or, if there is none, of the first largest or smallest value.
std::size_t winner(const std::vector<double>& values, Reduction reduction) {
  auto found = std::ranges::find_if(values, [](double value) { return std::isnan(value); });
  if (found == values.end()) {
    found = reduction == Reduction::min ? std::ranges::min_element(values)
                                        : std::ranges::max_element(values);
  }
  return static_cast<std::size_t>(found - values.begin());
}

std::vector<double> with_start(std::vector<double> values, std::optional<double> start) {
  if (start) values.insert(values.begin(), *start);
  return values;
}

/// The magnitude, which bounds a kernel's error, also allows for the rounding of the arguments of
/// exp and log.
Sum log_sum_exp(const std::vector<double>& values, double eps) {
  const double largest = values[winner(values, Reduction::max)];
  if (!std::isfinite(largest)) return {largest, 0};
  const double sum = sum_of(values, [&](double x) { return std::exp(x - largest); }).value;
  return {largest + std::log(sum + eps), std::abs(largest) + std::log(sum) + 1};
}

Sum reduce_one(const std::vector<double>& values, std::optional<double> start, Reduction reduction,
               const ScatterOptions& options) {
  const std::vector<double> all = with_start(values, start);
  switch (reduction) {
    case Reduction::sum: return sum_of(all, std::identity{});
    case Reduction::mean: return sum_of(all, std::identity{}).times(1 / count_of(values));
    case Reduction::mul:
      return {std::accumulate(all.begin(), all.end(), 1.0, std::multiplies{}), 0};
    case Reduction::std: {
      const double mean = mean_of(values);
      const double squares =
          sum_of(values, [&](double x) { return (x - mean) * (x - mean); }).value;
      const double deviation =
          std::sqrt((squares + start.value_or(0)) / count_of(values, options.unbiased));
      return {deviation, deviation + std::abs(mean)};
    }
    case Reduction::logsumexp:
      return values.empty() ? Sum{start.value_or(0), 0} : log_sum_exp(all, options.eps);
    default: return {all.empty() ? 0 : all[winner(all, reduction)], 0};
  }
}

/// The derivative of `reduce_one` with respect to `values[i]`.
Sum slope(std::vector<double> values, std::size_t i, std::optional<double> start,
          Reduction reduction, const ScatterOptions& options) {
  const Sum result = reduce_one(values, start, reduction, options);
  const double x = values[i];
  switch (reduction) {
    case Reduction::sum: return {1, 0};
    case Reduction::mean: return {1 / count_of(values), 1 / count_of(values)};
    case Reduction::mul: {
      values[i] = 1;
      const double others = reduce_one(values, start, reduction, options).value;
      return {others, std::abs(others)};
    }
    case Reduction::std: {
      const double mean = mean_of(values);
      const double factor =
          result.value == 0 ? 0 : 1 / (result.value * count_of(values, options.unbiased));
      return Sum{x - mean, std::abs(x) + std::abs(mean)}.times(factor);
    }
    case Reduction::logsumexp:
      if (result.value == -HUGE_VAL) return {};
      return Sum{1, 1 + result.magnitude + std::abs(x)}.times(std::exp(x - result.value));
    default:
      return {winner(with_start(values, start), reduction) == i + (start ? 1 : 0) ? 1.0 : 0.0, 0};
  }
}

/// Returns a function that gives the starting value of each element of `out`, if it has one.
auto starts_in(const TensorView& out, const ScatterOptions& options) {
  return [values = options.include_out ? to_doubles(out) : Array<double>(0)](int64_t i) {
    return values.size() > 0 ? std::optional(values[i]) : std::nullopt;
  };
}

}  // namespace

Array<Sum> div_reference(const TensorView& src_view, const TensorView& count_view) {
  const Array<double> src = to_doubles(src_view);
  const Array<double> count = to_doubles(count_view);
  Array<Sum> out(src.size());
  for (int64_t i = 0; i < src.size(); ++i) {
    const double divisor = count[i / (src.size() / count.size())];
    out[i].add(divisor != 0 ? src[i] / divisor : src[i]);
  }
  return out;
}

Reduced reduce_reference(const TensorView& src, const TensorView& index, const TensorView& out,
                         Reduction reduction, int dim, const ScatterOptions& options) {
  const Segments segments = segments_of(src, index, dim, [&](int axis) { return out.shape[axis]; });
  const auto start_of = starts_in(out, options);
  Reduced result{Array<Sum>(segments.all.size()), Array<int64_t>(segments.all.size())};
  for (int64_t i = 0; i < segments.all.size(); ++i) {
    const auto& [members, values] = segments.all[i];
    result.values[i] = reduce_one(values, start_of(i), reduction, options);
    if (reduction == Reduction::mean && integers.contains(src.dtype)) {
      const double sum = reduce_one(values, start_of(i), Reduction::sum, options).value;
      result.values[i] = {std::floor(sum / count_of(values)), 0};
    }
    const std::size_t skipped = start_of(i) ? 1 : 0;
    const std::size_t won = winner(with_start(values, start_of(i)), reduction);
    result.arg[i] =
        values.empty() || won < skipped ? segments.length : segments.row_of(members[won - skipped]);
  }
  return result;
}

Array<Sum> reduce_backward_reference(const TensorView& grad_view, const TensorView& src,
                                     const TensorView& index, const TensorView& out,
                                     Reduction reduction, int dim, const ScatterOptions& options) {
  const Segments segments = segments_of(src, index, dim, [&](int axis) { return out.shape[axis]; });
  const auto start_of = starts_in(out, options);
  const Array<double> grad = to_doubles(grad_view);
  Array<Sum> result(element_count(src));
  for (int64_t i = 0; i < segments.all.size(); ++i) {
    const auto& [members, values] = segments.all[i];
    for (std::size_t j = 0; j < members.size(); ++j) {
      result[members[j]] = slope(values, j, start_of(i), reduction, options).times(grad[i]);
    }
  }
  return result;
}

Array<Sum> softmax_reference(const TensorView& src, const TensorView& index,
                             const ScatterSoftmax& kind, int dim) {
  Array<Sum> result(element_count(src));
  for (const auto& [members, values] :
       segments_of(src, index, dim, [&](int) { return kind.segments; }).all) {
    for (std::size_t j = 0; j < members.size(); ++j) {
      const Sum total = log_sum_exp(values, kind.log ? kind.eps : 0);
      const Sum log{values[j] - total.value, std::abs(values[j]) + total.magnitude};
      result[members[j]] = kind.log ? log : Sum{1, log.magnitude}.times(std::exp(log.value));
    }
  }
  return result;
}

Array<Sum> softmax_backward_reference(const TensorView& grad, const TensorView& result_view,
                                      const TensorView& index, const ScatterSoftmax& kind,
                                      int dim) {
  const Array<double> y = to_doubles(result_view);
  Array<Sum> result(y.size());
  for (const auto& [members, g] :
       segments_of(grad, index, dim, [&](int) { return kind.segments; }).all) {
    for (std::size_t j = 0; j < members.size(); ++j) {
      const double own = y[members[j]];
      Sum& sum = result[members[j]];
      sum.add(kind.log ? g[j] : own * g[j]);
      for (std::size_t k = 0; k < members.size(); ++k) {
        sum.add(-g[k] * (kind.log ? std::exp(own) : own * y[members[k]]));
      }
    }
  }
  return result;
}

}  // namespace tilewright::scatter
