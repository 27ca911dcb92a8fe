#include "ops/scatter/with_engine.h"

namespace tilewright {
namespace scatter {
namespace {

/// `out` is like `input`.
Grouping checked_grouping(const char* op, Checks& check, const Argument& input,
                          const ScatterIndex& index, const Argument& out, int64_t segments,
                          int dim) {
  check.tensor(input, reals);
  const int axis = check_index(check, index, input, dim);
  check.tensor_like(out, input);
  check.shape(out, input->shape, input);
  check.writable(out, {input});
  check_apart(check, out, index);
  segments_spec(op, input.view, reals, index, dim, segments, {});
  return group(op, index, input->shape, axis, segments);
}

}  // namespace
}  // namespace scatter

void scatter_softmax(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     const ScatterSoftmax& kind, int dim, const Context& context) {
  using namespace scatter;
  const char* op = softmax_name(kind.log);
  Checks check(op);
  const TensorView written = out;
  const Grouping grouping =
      checked_grouping(op, check, {"src", src}, index, {"out", written}, kind.segments, dim);
  if (element_count(out) == 0) return;

  with_engine(grouping, context, [&](Engine& engine) {
    const TensorView x = grouping.arranged(src);
    Terms terms{x, Formula::exponential, {}, engine.table({{x}, {Combine::max, Ending::extreme}})};
    terms.q = engine.table(
        {terms, {Combine::add, kind.log ? Ending::log : Ending::share, false, kind.eps}});
    if (kind.log) terms.formula = Formula::less_both;
    engine.map(terms, grouping.arranged(out));
  });
}

void scatter_softmax_backward(const TensorView& grad, const TensorView& result,
                              const ScatterIndex& index, const MutableTensorView& grad_src,
                              const ScatterSoftmax& kind, int dim, const Context& context) {
  using namespace scatter;
  const char* op = "scatter_softmax_backward";
  Checks check(op);
  const TensorView written = grad_src;
  const Grouping grouping =
      checked_grouping(op, check, {"grad", grad}, index, {"grad_src", written}, kind.segments, dim);
  check.tensor_like({"result", result}, {"grad", grad});
  check.shape({"result", result}, grad.shape, {"grad", grad});
  check.separate({"grad_src", written}, {"result", result});
  if (element_count(grad_src) == 0) return;

  with_engine(grouping, context, [&](Engine& engine) {
    const TensorView g = grouping.arranged(grad);
    const TensorView y = grouping.arranged(result);
    const TensorView sums = engine.table({kind.log ? Terms{g} : Terms{g, Formula::product, y}});
    engine.map({y, kind.log ? Formula::log_softmax_gradient : Formula::softmax_gradient, g, sums},
               grouping.arranged(grad_src));
  });
}

}  // namespace tilewright
