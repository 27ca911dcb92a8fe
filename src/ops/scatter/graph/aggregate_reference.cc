// The specification of `aggregate` and its gradients, as scalar loops in float64 over unsorted
// edges.
#include "core/formats.h"
#include "ops/scatter/graph/aggregate.h"

namespace tilewright::scatter {
namespace {

/// One column of one edge, as row-major positions in the tensors.
struct Term {
  int64_t in_x;
  int64_t in_result;
  int64_t in_weight;
  double x;
  double weight;
  double edges;  ///< How many the target has.
};

template <class Visit>
void for_each_term(const TensorView& x_view, const EdgeList& edges, const AggregateOptions& options,
                   Visit visit) {
  const Array<double> x = to_doubles(x_view);
  const Array<double> sources = to_doubles(edges.source);
  const Array<double> targets = to_doubles(edges.target);
  const Array<double> weights = options.weight ? to_doubles(*options.weight) : Array<double>(0);
  const int64_t width = product(without(x_view.shape, 0));
  const int64_t heads = options.weight ? product(without(options.weight->shape, 0)) : 1;
  Array<double> counts(edges.num_targets);
  for (const double target : targets) ++counts[static_cast<int64_t>(target)];
  for (int64_t edge = 0; edge < sources.size(); ++edge) {
    const auto source = static_cast<int64_t>(sources[edge]);
    const auto target = static_cast<int64_t>(targets[edge]);
    for (int64_t col = 0; col < width; ++col) {
      const int64_t in_x = (source * width) + col;
      const int64_t in_weight = (edge * heads) + (col / (width / heads));
      visit(Term{in_x, (target * width) + col, in_weight, x[in_x],
                 options.weight ? weights[in_weight] : 1, counts[target]});
    }
  }
}

/// Ties are found among messages as the dtype would store them.
double stored_message(DType dtype, const Term& term) {
  const double message = term.x * term.weight;
  if (dtype == DType::float64) return message;
  if (dtype == DType::float32) return static_cast<float>(message);
  const FloatFormat& format = dtype == DType::float16 ? formats::float16 : formats::bfloat16;
  return format.decode(format.encode(message));
}

}  // namespace

Array<Sum> aggregate_reference(const TensorView& x, const EdgeList& edges,
                               const AggregateOptions& options) {
  Array<Sum> result(edges.num_targets * product(without(x.shape, 0)));
  Array<int64_t> seen(result.size());
  for_each_term(x, edges, options, [&](const Term& term) {
    Sum& own = result[term.in_result];
    if (!has_arg(options.reduction)) {
      return own.add(term.x * term.weight /
                     (options.reduction == Reduction::mean ? term.edges : 1));
    }
    const double message = stored_message(x.dtype, term);
    const bool is_better =
        options.reduction == Reduction::max ? message > own.value : message < own.value;
    if (seen[term.in_result]++ == 0 || is_better || std::isnan(message)) own.value = message;
  });
  return result;
}

AggregateReferenceGradients aggregate_backward_reference(const TensorView& grad_view,
                                                         const TensorView& x, const EdgeList& edges,
                                                         const AggregateOptions& options) {
  const Array<double> grad = to_doubles(grad_view);
  const Array<Sum> result = aggregate_reference(x, edges, options);
  const auto wins = [&](const Term& term) -> double {
    return stored_message(x.dtype, term) == result[term.in_result].value ? 1 : 0;
  };
  Array<double> ties(result.size());
  for (int64_t i = 0; i < ties.size(); ++i) ties[i] = result[i].value == 0 ? 1 : 0;
  for_each_term(x, edges, options, [&](const Term& term) { ties[term.in_result] += wins(term); });

  AggregateReferenceGradients gradients{
      Array<Sum>(element_count(x)),
      Array<Sum>(options.weight ? element_count(*options.weight) : 0)};
  for_each_term(x, edges, options, [&](const Term& term) {
    double of_message = grad[term.in_result];
    if (options.reduction == Reduction::mean) of_message /= term.edges;
    if (has_arg(options.reduction)) of_message = wins(term) * (of_message / ties[term.in_result]);
    gradients.x[term.in_x].add(of_message * term.weight);
    if (options.weight) gradients.weight[term.in_weight].add(of_message * term.x);
  });
  return gradients;
}

}  // namespace tilewright::scatter
