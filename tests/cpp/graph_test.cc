// Sorting a graph, `aggregate` and its gradients.
#include "ops/scatter/graph/aggregate.h"
#include "support/results.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(ScatterGraph);

constexpr auto reals = {DType::float32, DType::float16, DType::bfloat16, DType::float64};
constexpr auto reductions = {Reduction::sum, Reduction::mean, Reduction::min, Reduction::max};

/// The edges as the references take them, and memory for their sorted form.
struct Edges {
  Tensor source;
  Tensor target;
  Tensor source_offsets;
  Tensor target_offsets;
  Tensor links;

  /// With `hubs`, three edges in four start at one node, and as many end at one.
  Edges(Random& random, int64_t sources, int64_t targets, int64_t count, bool hubs)
      : source(ends(random, sources, count, hubs)),
        target(ends(random, targets, count, hubs)),
        source_offsets(DType::int64, {sources + 1}),
        target_offsets(DType::int64, {targets + 1}),
        links(on_gpu() || !random.one_in(4) ? DType::int32 : DType::int64, {2, count, 2}) {}

  static Tensor ends(Random& random, int64_t nodes, int64_t count, bool hub) {
    Tensor index(random.pick({DType::int32, DType::int64}), {count}, random, Tensor::Use::output);
    index.fill([&](int64_t) {
      const int64_t node = hub && !random.one_in(4) ? nodes / 2 : random.between(0, nodes - 1);
      return static_cast<double>(node);
    });
    return index;
  }

  Graph sort(const Context& context = {}) const {
    return sort_graph(source, target, {source_offsets, target_offsets, links}, context);
  }

  int64_t count() const { return source.view().shape[0]; }
  int64_t sources() const { return source_offsets.view().shape[0] - 1; }
  int64_t targets() const { return target_offsets.view().shape[0] - 1; }
  scatter::EdgeList list() const { return {source, target, targets()}; }
};

/// A minimum or a maximum gets few distinct values, so that there are ties and zeros.
Tensor values_for(Reduction reduction, DType dtype, const Dims& shape, Random& random) {
  Tensor tensor(dtype, shape, random, Tensor::Use::output);
  const bool has_specials = random.one_in(4);
  tensor.fill([&](int64_t) {
    if (has_specials && random.one_in(300)) return random.pick<double>({NAN, HUGE_VAL, -HUGE_VAL});
    return scatter::has_arg(reduction) ? std::round(3 * random.normal()) / 4 : random.normal();
  });
  return tensor;
}

/// `weight_axes` is 0 for no weights, 1 for one to each edge, and 2 for one to each head.
void check(Random& random, const Edges& edges, const Dims& row, int weight_axes,
           Reduction reduction, DType dtype) {
  SCOPED_TRACE(text(edges.count(), " edges, rows ", row, ", weight axes ", weight_axes,
                    ", reduction ", static_cast<int>(reduction)));
  const Dims x_shape = joined({edges.sources()}, row);
  const Dims out_shape = joined({edges.targets()}, row);
  const Dims weight_shape = slice(joined({edges.count()}, row), 0, std::max(weight_axes, 1));
  const Tensor x = values_for(reduction, dtype, x_shape, random);
  const Tensor weight = values_for(reduction, dtype, weight_shape, random);
  const Tensor grad = normal_tensor(dtype, out_shape, random);
  AggregateOptions options{reduction};
  if (weight_axes > 0) options.weight = weight;

  auto gradients = scatter::aggregate_backward_reference(grad, x, edges.list(), options);
  std::vector<Wanted> wanted{
      {dtype, out_shape, scatter::aggregate_reference(x, edges.list(), options)},
      {dtype, x_shape, std::move(gradients.x)}};
  if (options.weight) wanted.push_back({dtype, weight_shape, std::move(gradients.weight)});
  expect_results(random, wanted, [&](std::vector<Tensor>& outs, const Context& context) {
    const Graph graph = edges.sort(context);
    aggregate(x, graph, outs[0], options, context);
    AggregateGradients written{outs[1].view()};
    if (options.weight) written.weight = outs[2].view();
    aggregate_backward(grad, graph, written, options, {x.view(), outs[0].view()}, context);
  });
}

TEST_P(ScatterGraph, MatchesTheReferences) {
  for_each_seed(60, [](Random& random) {
    const Edges edges(random, random.between(1, 12), random.between(1, 12), random.size(90),
                      random.one_in(3));
    const Dims row = random.shape(3, on_gpu() ? 48 : 200);
    const auto weight_axes = static_cast<int>(random.between(0, row.size() > 0 ? 2 : 1));
    check(random, edges, row, weight_axes, random.pick(reductions), random.pick(reals));
  });
}

TEST_P(ScatterGraph, HeadsMayHaveAnyWidth) {
  Random random(0);
  const Edges edges(random, 5, 4, 45, true);
  for (const Dims& row : {Dims{37, 1}, Dims{9, 4}, Dims{5, 8}, Dims{3, 70}, Dims{2, 1100}}) {
    check(random, edges, row, 2, Reduction::mean, DType::float32);
    check(random, edges, row, 2, Reduction::max, random.pick(reals));
  }
}

// On a GPU a lane takes eight of these columns if they are aligned, and otherwise four.
TEST_P(ScatterGraph, AlignmentChangesNoBitOfSixteenBitRows) {
  Random random(0);
  Edges edges(random, 5, 2, 300, false);
  // Sources 0 and 1 are huge and cancel, so what they swallow shows the order of the sum.
  edges.source.fill([](int64_t edge) { return static_cast<double>(edge % 5); });
  edges.target.fill([](int64_t edge) { return edge < 30 ? 0 : 1; });
  const Graph graph = edges.sort();
  const auto sums = [&](Layout layout, int64_t width) {
    Random own(0);
    own.layout = layout;
    Tensor x(DType::bfloat16, {5, width}, own);
    x.fill([&](int64_t i) { return i < width ? 0x1p30 : i < 2 * width ? -0x1p30 : own.normal(); });
    const Tensor out(DType::bfloat16, {2, width}, own, Tensor::Use::output);
    aggregate(x, graph, out);
    return out.values();
  };
  for (const int64_t width : {8, 24, 136}) {
    EXPECT_TRUE(identical(sums(Layout::aligned, width), sums(Layout::shifted, width)));
  }
  random.layout = Layout::aligned;
  for (const Reduction reduction : {Reduction::mean, Reduction::max}) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      check(random, edges, {3, 8}, 2, reduction, dtype);
    }
  }
}

// Those hubs span many parts on a CPU, and a whole branch on a GPU.
TEST_P(ScatterGraph, HubsAreSharedOut) {
  Random random(0);
  const Edges edges(random, 40, 30, 48000, true);
  check(random, edges, {4}, 0, Reduction::mean, DType::float32);
  check(random, edges, {}, 1, Reduction::min, DType::float32);
}

TEST_P(ScatterGraph, MostNodesMayHaveNoEdges) {
  Random random(0);
  check(random, Edges(random, 2500, 3000, 20, false), {2}, 1, Reduction::max, DType::float32);
}

TEST_P(ScatterGraph, AMeanSurvivesASumThatOverflows) {
  Random random(0);
  for (const DType dtype : {DType::float32, DType::float64}) {
    const double huge = dtype == DType::float32 ? 0x1p127 : 0x1p1023;
    for (const int64_t count : {8, 3000}) {
      const Edges edges(random, 1, 1, count, false);
      const Tensor x(dtype, {1, 2}, {huge, 1});
      const Tensor out(dtype, {1, 2});
      aggregate(x, edges.sort(), out, {Reduction::mean});
      EXPECT_TRUE(identical(out.values(), {huge, 1}));
    }
  }
}

TEST_P(ScatterGraph, ANodeOutOfRangeIsNamed) {
  Random random(0);
  Edges edges(random, 3, 2, 4, false);
  edges.source.assign({0, 1, 2, 1});
  edges.target.assign({1, 0, 2, -1});
  EXPECT_EQ(message_of<IndexError>([&] {
              edges.sort();
              synchronize();
            }),
            "Graph: target[2] must be in [0, 2), got 2");
  if (!on_gpu()) return;

  // A GPU has dropped the two edges, in both directions.
  const Graph graph{edges.source_offsets, edges.target_offsets, edges.links};
  const Tensor x(DType::float32, {3}, {1, 10, 100});
  const Tensor weight(DType::float32, {4}, {1, 2, 3, 4});
  const Tensor out(DType::float32, {2});
  const Tensor of_x(DType::float32, {3});
  const Tensor of_weight(DType::float32, {4});
  aggregate(x, graph, out, {.weight = weight.view()});
  aggregate_backward(out, graph, {of_x.view(), of_weight.view()}, {.weight = weight.view()},
                     {x.view()});
  EXPECT_TRUE(identical(out.values(), {20, 1}));
  EXPECT_TRUE(identical(of_x.values(), {1, 40, 0}));
  EXPECT_TRUE(identical(of_weight.values(), {1, 200, 0, 0}));
}

TEST_P(ScatterGraph, RefusesWhatItCannotCompute) {
  Random random(0);
  const Edges edges(random, 3, 3, 4, false);
  const Graph graph = edges.sort();
  const Tensor x(DType::float32, {3});
  const Tensor out(DType::float32, {3});
  const Tensor of_weight(DType::float32, {4});
  EXPECT_THROW(aggregate(x, graph, x), ValueError);
  EXPECT_THROW(aggregate(x, graph, out, {Reduction::mul}), ValueError);
  EXPECT_THROW(aggregate_backward(x, graph, {out.view()}, {Reduction::max}), ValueError);
  EXPECT_THROW(aggregate_backward(x, graph, {.weight = of_weight.view()}), ValueError);
  EXPECT_THROW(sort_graph(edges.source, edges.target,
                          {edges.source_offsets, edges.source_offsets, edges.links}),
               ValueError);
}

}  // namespace
}  // namespace tilewright::test
