// The public scatter_softmax and its backward pass, as passes of an engine.
#include "ops/scatter/scatter_checked.h"
#include "ops/scatter/with_engine.h"

namespace tilewright {
namespace scatter {
namespace {

/// Checks `out`, which must be like the input, and the number of segments.
Grouping checked_grouping(Checks& check, const Checked<SoftmaxInputs>& checked, const Argument& out,
                          int64_t segments) {
  const RowInputs& inputs = checked.inputs().rows;
  const Argument input{inputs.name, inputs.src};
  check.tensor_like(out, input);
  check.shape(out, input->shape, input);
  check.writable(out, {input});
  check_apart(check, out, inputs.index);
  segments_spec(checked, segments, {});
  return group(checked.op(), inputs.index, input->shape, checked.specs(), segments);
}

/// No tensor of a softmax has a slice for each segment, so their numbers are free to change.
template <class Passes>
void with_any_numbering(const Grouping& grouping, const Context& context, const Passes& passes) {
  if (!is_sparse(grouping)) return with_engine(grouping, context, passes);
  with_used_segments(grouping, context, [&](Engine& engine, const auto&) { passes(engine); });
}

}  // namespace

void check_results_and_run(const Checked<SoftmaxInputs>& checked, const MutableTensorView& out,
                           const ScatterSoftmax& kind, const Context& context) {
  Checks check = checked.checks();
  const TensorView written = out;
  const Grouping grouping = checked_grouping(check, checked, {"out", written}, kind.segments);
  if (element_count(out) == 0) return;

  with_any_numbering(grouping, context, [&](Engine& engine) {
    const TensorView x = grouping.arranged(checked.inputs().rows.src);
    Terms terms{x, Formula::exponential, {}, engine.table({{x}, {Combine::max, Ending::extreme}})};
    terms.q = engine.table(
        {terms, {Combine::add, kind.log ? Ending::log : Ending::share, false, kind.eps}});
    if (kind.log) terms.formula = Formula::less_both;
    engine.map(terms, grouping.arranged(out));
  });
}

void check_results_and_run(const Checked<SoftmaxInputs>& checked, const TensorView& result,
                           const MutableTensorView& grad_src, const ScatterSoftmax& kind,
                           const Context& context) {
  Checks check = checked.checks();
  const TensorView& grad = checked.inputs().rows.src;
  const TensorView written = grad_src;
  const Grouping grouping = checked_grouping(check, checked, {"grad_src", written}, kind.segments);
  check.tensor_like({"result", result}, {"grad", grad});
  check.shape({"result", result}, grad.shape, {"grad", grad});
  check.separate({"grad_src", written}, {"result", result});
  if (element_count(grad_src) == 0) return;

  with_any_numbering(grouping, context, [&](Engine& engine) {
    const TensorView g = grouping.arranged(grad);
    const TensorView y = grouping.arranged(result);
    const TensorView sums = engine.table({kind.log ? Terms{g} : Terms{g, Formula::product, y}});
    engine.map({y, kind.log ? Formula::log_softmax_gradient : Formula::softmax_gradient, g, sums},
               grouping.arranged(grad_src));
  });
}

}  // namespace scatter

void scatter_softmax(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     const ScatterSoftmax& kind, int dim, const Context& context) {
  using namespace scatter;
  const Checked checked(softmax_name(kind.log), SoftmaxInputs{{src, index, dim}});
  check_results_and_run(checked, out, kind, context);
}

void scatter_softmax_backward(const TensorView& grad, const TensorView& result,
                              const ScatterIndex& index, const MutableTensorView& grad_src,
                              const ScatterSoftmax& kind, int dim, const Context& context) {
  using namespace scatter;
  const Checked checked(softmax_backward_name, SoftmaxInputs{{grad, index, dim, "grad"}});
  check_results_and_run(checked, result, grad_src, kind, context);
}

}  // namespace tilewright
