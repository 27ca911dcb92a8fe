// The public `aggregate` and its backward pass: their checks, and the passes that compute them.
#include "ops/scatter/graph/aggregate.h"

#include "ops/dispatch.h"
#include "ops/scatter/graph/graph_pass.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright {
namespace scatter {
namespace {

using Kind = GraphPass::Kind;

// ---- Checks

/// Checks a tensor with a row for each of `nodes` nodes, and the options that go with it.
void check_rows_and_options(Checks& check, const Argument& rows, int64_t nodes, const char* noun,
                            int64_t edges, const AggregateOptions& options) {
  if (rows->rank() == 0 || rows->shape[0] != nodes) {
    check.fail(rows.name, " must have shape [", nodes, ", ...] for a graph of ",
               counted(nodes, noun), ", got ", rows->shape);
  }
  const Reduction reduction = options.reduction;
  if (reduction != Reduction::sum && reduction != Reduction::mean && !has_arg(reduction)) {
    check.fail("reduction must be sum, mean, min or max");
  }
  if (!options.weight) return;
  const Argument weight{"weight", *options.weight};
  check.tensor_like(weight, rows);
  if (weight->shape == Dims{edges}) return;
  if (rows->rank() == 1) return check.shape(weight, {edges});
  const Dims with_heads{edges, rows->shape[1]};
  if (weight->shape == with_heads) return;
  check.fail("weight must have shape ", Dims{edges}, " or ", with_heads, " for ",
             counted(edges, "edge"), " and ", rows.name, ' ', rows->shape, ", got ", weight->shape);
}

ResultSpec with_rows(const TensorView& like, int64_t rows) {
  ResultSpec spec{like.dtype, like.shape};
  spec.shape[0] = rows;
  return spec;
}

// ---- Passes

GraphRows rows_of(const TensorView& view) {
  if (element_count(view) == 0) return {};
  return {static_cast<std::byte*>(const_cast<void*>(view.data)),
          view.strides[0] * size_of(view.dtype)};
}

GraphRows input_rows(Staging& call, const Optional& view) {
  return view ? rows_of(call.input(*view, view->rank() - 1)) : GraphRows{};
}

GraphRows output_rows(Staging& call, const MutableTensorView& view) {
  return rows_of(call.output(view, view.rank() - 1));
}

Adjacency adjacency(const TensorView& offsets, const TensorView& edges, int64_t direction) {
  return {static_cast<const int64_t*>(offsets.data),
          advanced(edges.data, direction * byte_count(edges) / 2), edges.dtype,
          offsets.shape[0] - 1, edges.shape[1]};
}

/// A sum over each target's edges, which still lacks its output. `rows` gives the dtype and width.
GraphPass pass_over_targets(Staging& call, const TensorView& rows, const Optional& x,
                            const Graph& graph, const AggregateOptions& options) {
  const bool has_heads = options.weight && options.weight->rank() == 2;
  return {
      .kind = Kind::sum,
      .dtype = rows.dtype,
      .by = adjacency(graph.target_offsets, graph.edges, 0),
      .width = product(slice(rows.shape, 1, rows.rank())),
      .heads = has_heads ? rows.shape[1] : 1,
      .head_width = product(slice(rows.shape, has_heads ? 2 : 1, rows.rank())),
      .out = {},
      .gathered = input_rows(call, x),
      .weight = input_rows(call, options.weight),
      .smallest = options.reduction == Reduction::min,
      .divides = options.reduction == Reduction::mean,
  };
}

/// The passes of one backward call, in order. They hold all the scratch memory that they need.
std::vector<GraphPass> backward_passes(Staging& call, const AggregateBackwardInputs& inputs,
                                       const AggregateGradients& gradients) {
  const auto& [grad, graph, options, saved] = inputs;
  const bool is_extreme = has_arg(options.reduction);
  const Optional x = is_extreme || gradients.weight ? saved.x : std::nullopt;
  GraphPass targets = pass_over_targets(call, grad, x, graph, options);
  targets.grad = input_rows(call, grad);

  std::vector<GraphPass> passes;
  if (is_extreme) {
    const int64_t stride = targets.width * size_of(real_dtype(grad.dtype));
    targets.own = input_rows(call, saved.result);
    targets.shares = {call.scratch().take<std::byte>(stride, targets.by.nodes), stride};
    GraphPass& shares = passes.emplace_back(targets);
    shares.kind = Kind::shares;
    shares.out = targets.shares;
  }
  if (gradients.x) {
    GraphPass& sources = passes.emplace_back(targets);
    sources.kind = is_extreme ? Kind::winners : Kind::sum;
    sources.by = adjacency(graph.source_offsets, graph.edges, 1);
    sources.out = output_rows(call, *gradients.x);
    sources.gathered = is_extreme ? targets.own : targets.grad;
    sources.own = targets.gathered;
    sources.divides = false;
    sources.neighbour_offsets = targets.divides ? targets.by.offsets : nullptr;
  }
  if (gradients.weight) {
    GraphPass& edges = passes.emplace_back(targets);
    edges.kind = is_extreme ? Kind::winning_dots : Kind::dots;
    edges.out = output_rows(call, *gradients.weight);
  }
  return passes;
}

}  // namespace

ResultSpec check_inputs(Checks& check, const AggregateInputs& inputs) {
  const Argument x{"x", inputs.x};
  check.tensor(x, reals);
  const GraphCounts counts = check_graph(check, inputs.graph);
  check_rows_and_options(check, x, counts.sources, "source", counts.edges, inputs.options);
  return with_rows(inputs.x, counts.targets);
}

void check_results_and_run(const Checked<AggregateInputs>& checked, const MutableTensorView& out,
                           const Context& context) {
  const AggregateInputs& inputs = checked.inputs();
  const Graph& graph = inputs.graph;
  checked.checks().results({Expected::as("out", out, checked.specs())},
                           {{"x", inputs.x},
                            {"weight", inputs.options.weight},
                            {"graph", graph.edges},
                            {"graph", graph.source_offsets},
                            {"graph", graph.target_offsets}});
  dispatch(checked.op(), out.device, context, [&](auto& call) {
    GraphPass pass = pass_over_targets(call, inputs.x, inputs.x, graph, inputs.options);
    if (has_arg(inputs.options.reduction)) pass.kind = Kind::extreme;
    pass.out = output_rows(call, out);
    run(call, std::span(&pass, 1));
  });
}

ResultSpec check_inputs(Checks& check, const AggregateBackwardInputs& inputs) {
  const Argument grad{"grad", inputs.grad};
  check.tensor(grad, reals);
  const GraphCounts counts = check_graph(check, inputs.graph);
  check_rows_and_options(check, grad, counts.targets, "target", counts.edges, inputs.options);
  const ResultSpec of_x = with_rows(inputs.grad, counts.sources);
  check.optional_tensor(Expected::as("saved.x", inputs.saved.x, of_x));
  check.optional_tensor(Expected::like("saved.result", inputs.saved.result, inputs.grad));
  if (has_arg(inputs.options.reduction) && !(inputs.saved.x && inputs.saved.result)) {
    check.fail("saved.x and saved.result must be given for min and max");
  }
  return of_x;
}

void check_results_and_run(const Checked<AggregateBackwardInputs>& checked,
                           const AggregateGradients& gradients, const Context& context) {
  Checks check = checked.checks();
  const AggregateBackwardInputs& inputs = checked.inputs();
  const Optional& weight = inputs.options.weight;
  if (gradients.weight && !(weight && inputs.saved.x)) {
    check.fail("weight and saved.x must be given for the gradient of weight");
  }
  check.results(
      {Expected::as("gradients.x", gradients.x, checked.specs()),
       Expected::like("gradients.weight", gradients.weight, weight.value_or(inputs.grad))},
      {{"grad", inputs.grad},
       {"weight", weight},
       {"saved.x", inputs.saved.x},
       {"saved.result", inputs.saved.result},
       {"graph", inputs.graph.edges},
       {"graph", inputs.graph.source_offsets},
       {"graph", inputs.graph.target_offsets}});
  dispatch(checked.op(), inputs.grad.device, context,
           [&](auto& call) { run(call, backward_passes(call, inputs, gradients)); });
}

}  // namespace scatter

void aggregate(const TensorView& x, const Graph& graph, const MutableTensorView& out,
               const AggregateOptions& options, const Context& context) {
  const Checked checked(scatter::aggregate_name, scatter::AggregateInputs{x, graph, options});
  check_results_and_run(checked, out, context);
}

void aggregate_backward(const TensorView& grad, const Graph& graph,
                        const AggregateGradients& gradients, const AggregateOptions& options,
                        const AggregateSaved& saved, const Context& context) {
  const Checked checked(scatter::aggregate_backward_name,
                        scatter::AggregateBackwardInputs{grad, graph, options, saved});
  check_results_and_run(checked, gradients, context);
}

}  // namespace tilewright
