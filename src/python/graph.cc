// The exports of `Graph` and `aggregate` to Python.
#include "ops/scatter/graph/aggregate.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using namespace scatter;

/// Python passes a graph as a `GraphParts` tuple.
Graph graph_of(Call& call, nb::handle parts) {
  const auto [source_offsets, target_offsets, edges] = items_of<3>(parts);
  return {call.input("graph", source_offsets), call.input("graph", target_offsets),
          call.input("graph", edges)};
}

AggregateOptions options_of(Call& call, nb::handle reduce, nb::handle weight) {
  constexpr std::array reductions{Reduction::sum, Reduction::mean, Reduction::min, Reduction::max};
  return {reductions[call.choice<std::size_t>("reduce", reduce, {"sum", "mean", "min", "max"})],
          call.optional_input("weight", weight)};
}

nb::tuple run_sort(nb::handle source_object, nb::handle target_object, nb::handle num_sources,
                   nb::handle num_targets) {
  Call call(graph_name);
  const TensorView source = call.input("source", source_object);
  const TensorView target = call.input("target", target_object);
  const int64_t sources = call.integer("num_sources", num_sources);
  const int64_t targets = call.integer("num_targets", num_targets);
  Checks check(graph_name);
  const GraphCounts counts = check_edges(check, source, target, sources, targets);
  const Call::Output by_source = call.allocate({DType::int64, {sources + 1}});
  const Call::Output by_target = call.allocate({DType::int64, {targets + 1}});
  const Call::Output edges = call.allocate({counts.narrowest_dtype(), {2, counts.edges, 2}});
  call.run([&](const Context& context) {
    sort_graph(source, target, {by_source.view, by_target.view, edges.view}, context);
  });
  return nb::make_tuple(by_source.object, by_target.object, edges.object);
}

nb::object run_aggregate(nb::handle x, nb::handle graph, nb::handle reduce, nb::handle weight) {
  Call call(aggregate_name);
  const Checked checked(aggregate_name, AggregateInputs{call.input("x", x), graph_of(call, graph),
                                                        options_of(call, reduce, weight)});
  const Call::Output out = call.allocate(checked.specs());
  call.run([&](const Context& context) { check_results_and_run(checked, out.view, context); });
  return out.object;
}

/// Returns the gradients of x and weight, with None for one that was not asked for.
nb::tuple run_backward(nb::handle grad, nb::handle graph, nb::handle reduce, nb::handle weight,
                       nb::handle x, nb::handle result, bool of_x, bool of_weight) {
  Call call(aggregate_backward_name);
  const AggregateBackwardInputs inputs{
      call.input("grad", grad),
      graph_of(call, graph),
      options_of(call, reduce, weight),
      {call.optional_input("saved.x", x), call.optional_input("saved.result", result)}};
  const Checked checked(aggregate_backward_name, inputs);
  const auto allocate = [&](const ResultSpec& spec, std::optional<MutableTensorView>& view) {
    const Call::Output out = call.allocate(spec);
    view = out.view;
    return out.object;
  };
  AggregateGradients gradients;
  const std::optional<TensorView>& weights = inputs.options.weight;
  const nb::object grad_x = of_x ? allocate(checked.specs(), gradients.x) : nb::none();
  const nb::object grad_weight = of_weight && weights
                                     ? allocate({weights->dtype, weights->shape}, gradients.weight)
                                     : nb::none();
  call.run([&](const Context& context) { check_results_and_run(checked, gradients, context); });
  return nb::make_tuple(grad_x, grad_weight);
}

const Exports exports([](nb::module_& module) {
  define(module, run_sort,
         "sort_graph(source: Tensor, target: Tensor, num_sources: int, num_targets: int) "
         "-> GraphParts");
  define(module, run_aggregate,
         "aggregate(x: SameKind, graph: GraphParts, reduce: str, weight: Tensor | None) "
         "-> SameKind");
  define(module, run_backward,
         "aggregate_backward(grad: SameKind, graph: GraphParts, reduce: str, "
         "weight: Tensor | None, x: Tensor | None, result: Tensor | None, of_x: bool, "
         "of_weight: bool) -> tuple[SameKind | None, SameKind | None]");
});

}  // namespace
}  // namespace tilewright::python
