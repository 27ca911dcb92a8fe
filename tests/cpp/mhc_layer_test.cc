// The steps of a hyper-connection before a sublayer.
#include "ops/mhc/pre/pre_backward.h"
#include "ops/mhc/pre/pre_plan.h"
#include "ops/mhc/reduce/reduce.h"
#include "support/results.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(MhcSinkhorn);
TILEWRIGHT_KERNEL_SUITE(MhcReduce);
TILEWRIGHT_KERNEL_SUITE(MhcPre);
TILEWRIGHT_AMX_SUITE(MhcPreOnTiles);
TILEWRIGHT_GPU_SUITE(MhcPreOnGpu, cuda::Tier::portable);

constexpr DType f32 = DType::float32;

Array<Sum> loosened(Array<Sum> want, double factor) {
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude *= factor;
  return want;
}

/// Each of the 39 steps rounds, and so does the exponential's argument.
Array<Sum> iterated(const Array<Sum>& want) { return loosened(want, 8); }

/// A GPU keeps 16 bits of each factor.
Array<Sum> projected(const Array<Sum>& want) { return loosened(want, on_gpu() ? 64 : 2); }

MhcOptions random_options(Random& random) {
  return {random.pick({1, 2, 20}), random.pick({1e-6F, 0.0F, 0.01F}), random.pick({1e-6F, 0.5F})};
}

TEST_P(MhcSinkhorn, MatchesReferenceInBothDirections) {
  int64_t turn = 0;
  for_each_seed(24, [&](Random& random) {
    const int64_t n = (turn++ % 8) + 1;
    const Dims shape = joined(random.shape(2, 40), {n, n});
    const DType dtype = random.float_dtype();
    const MhcOptions options = random_options(random);
    Tensor logits = normal_tensor(dtype, shape, random);
    if (product(shape) > 0 && random.one_in(4)) logits.set(0, NAN);
    const Tensor grad = normal_tensor(f32, shape, random);
    expect_results(random,
                   {{f32, shape, iterated(mhc::reference(mhc::SinkhornJob{logits, options}))},
                    {dtype, shape, mhc::reference(mhc::SinkhornJob{logits, options, grad})}},
                   [&](std::vector<Tensor>& out, const Context& context) {
                     mhc_sinkhorn(logits, out[0], options, context);
                     mhc_sinkhorn_backward(grad, logits, out[1], options, context);
                   });
  });
}

TEST_P(MhcSinkhorn, TakesLogitsOfAnySize) {
  Random random(0);
  const Tensor logits(f32, {3, 3}, {900, 899, -HUGE_VAL, -900, -901, -902, 0, 1e30, -1e30});
  const Tensor grad = normal_tensor(f32, {3, 3}, random);
  expect_results(random,
                 {{f32, {3, 3}, iterated(mhc::reference(mhc::SinkhornJob{logits, {}}))},
                  {f32, {3, 3}, mhc::reference(mhc::SinkhornJob{logits, {}, grad})}},
                 [&](std::vector<Tensor>& out, const Context& context) {
                   mhc_sinkhorn(logits, out[0], {}, context);
                   mhc_sinkhorn_backward(grad, logits, out[1], {}, context);
                 });
}

TEST_P(MhcSinkhorn, CarriesBackGradientsAtTheTopOfTheRange) {
  Random random(0);
  const Dims shape{20, 4, 4};
  Tensor logits(f32, shape);
  Tensor grad(f32, shape);
  logits.fill([&](int64_t) { return 5 * random.normal(); });
  grad.fill([&](int64_t i) { return random.normal() * (i / 16 % 2 == 0 ? 3e37 : 1e-25); });
  expect_results(random, {{f32, shape, mhc::reference(mhc::SinkhornJob{logits, {}, grad})}},
                 [&](std::vector<Tensor>& out, const Context& context) {
                   mhc_sinkhorn_backward(grad, logits, out[0], {}, context);
                 });
}

// A GPU's backward pass keeps 40 steps at a time. These logits converge too slowly to hide one.
TEST_P(MhcSinkhorn, RunsEveryIteration) {
  Random random(0);
  const Tensor logits(f32, {3, 3}, {0, 1, 2, -12, 0, 1, -14, -13, 0});
  const Tensor grad = normal_tensor(f32, {3, 3}, random);
  for (const int iters : {21, 41, 90}) {
    const MhcOptions options{.iters = iters};
    expect_results(random,
                   {{f32, {3, 3}, iterated(mhc::reference(mhc::SinkhornJob{logits, options}))},
                    {f32, {3, 3}, mhc::reference(mhc::SinkhornJob{logits, options, grad})}},
                   [&](std::vector<Tensor>& out, const Context& context) {
                     mhc_sinkhorn(logits, out[0], options, context);
                     mhc_sinkhorn_backward(grad, logits, out[1], options, context);
                   });
  }
}

void check_reduce(Random& random, const Dims& tokens, int64_t n, int64_t width) {
  const DType dtype = random.float_dtype();
  const Tensor x = normal_tensor(dtype, joined(tokens, {n, width}), random);
  const Tensor h_pre = normal_tensor(f32, appended(tokens, n), random);
  const Tensor grad = normal_tensor(dtype, appended(tokens, width), random);
  const mhc::ReduceInputs inputs{x, h_pre};
  const auto want = mhc::backward_reference(grad, inputs);
  expect_results(random,
                 {{dtype, grad.view().shape, mhc::reference(inputs)},
                  {dtype, x.view().shape, want.x},
                  {f32, h_pre.view().shape, want.h_pre}},
                 [&](std::vector<Tensor>& out, const Context& context) {
                   mhc_reduce(x, h_pre, out[0], context);
                   mhc_reduce_backward(grad, x, h_pre, {out[1], out[2]}, context);
                 });
}

TEST_P(MhcReduce, MatchesReferenceInBothDirections) {
  for_each_seed(25, [](Random& random) {
    const Dims tokens = random.shape(2, 6);
    check_reduce(random, tokens, random.size(10),
                 random.size(1200 / std::max<int64_t>(product(tokens), 2)));
  });
  for_each_dtype_and_alignment([](Random& random) { check_reduce(random, {2}, 4, 64); });
  Random random(0);
  check_reduce(random, {}, 2, 2100);
  check_reduce(random, {3}, 0, 9);
  check_reduce(random, {3}, 4, 0);
}

/// Random streams and parameters, with logits of about unit size.
struct Layer {
  Layer(Random& random, const Dims& token_shape, int64_t streams, int64_t columns,
        bool head = false)
      : tokens(token_shape),
        n(streams),
        width(columns),
        mixes(head ? n : n * (n + 2)),
        dtype(random.float_dtype()),
        options(random_options(random)),
        x(normal_tensor(dtype, shape({n, width}), random)),
        weight(f32, {mixes, n * width}, random),
        scale(normal_tensor(f32, {head && random.one_in(2) ? 1 : 3}, random)),
        bias(normal_tensor(f32, {mixes}, random)) {
    weight.fill([&](int64_t) { return random.normal() / std::sqrt(n * width); });
  }

  bool is_head() const { return mixes == n; }
  Dims shape(const Dims& tail) const { return joined(tokens, tail); }
  MhcParameters parameters() const { return {weight, scale, bias}; }

  Dims tokens;
  int64_t n;
  int64_t width;
  int64_t mixes;
  DType dtype;
  MhcOptions options;
  Tensor x;
  Tensor weight;
  Tensor scale;
  Tensor bias;
};

/// h_in, h_pre and the projection; then h_post and h_res, unless the layer is a head.
std::vector<Wanted> wanted_from(const Layer& layer, const TensorView& x) {
  const auto want = mhc::reference(mhc::PreInputs{x, layer.parameters(), layer.options});
  std::vector<Wanted> wanted{{layer.dtype, layer.shape({layer.width}), projected(want.h_in)},
                             {f32, layer.shape({layer.n}), projected(want.h_pre)},
                             {f32, layer.shape({layer.mixes + 1}), projected(want.projection)}};
  if (layer.is_head()) return wanted;
  wanted.push_back({f32, layer.shape({layer.n}), projected(want.h_post)});
  wanted.push_back({f32, layer.shape({layer.n, layer.n}), projected(iterated(want.h_res))});
  return wanted;
}

MhcCoefficients coefficients_in(const std::vector<Tensor>& out, const Layer& layer) {
  if (layer.is_head()) return {.h_pre = out[1], .projection = out[2]};
  return {out[1], out[3], out[4], out[2]};
}

// The fused call and its parts take turns, and must give the same bits.
void check_forward(Random& random, const Layer& layer) {
  bool fused = random.one_in(2);
  expect_results(
      random, wanted_from(layer, layer.x), [&](std::vector<Tensor>& out, const Context& context) {
        const MhcCoefficients coefficients = coefficients_in(out, layer);
        fused = !fused;
        if (fused) {
          return mhc_pre(layer.x, layer.parameters(), out[0], coefficients, layer.options, context);
        }
        mhc_coefficients(layer.x, layer.parameters(), coefficients, layer.options, context);
        mhc_reduce(layer.x, out[1], out[0], context);
      });
}

void check_post_pre(Random& random, const Layer& layer, bool identity = false) {
  const Tensor mixing = normal_tensor(f32, layer.shape({layer.n, layer.n}), random);
  const auto h_res = identity ? std::nullopt : std::optional<TensorView>(mixing);
  const Tensor h_out = normal_tensor(layer.dtype, layer.shape({layer.width}), random);
  const Tensor h_post = normal_tensor(f32, layer.shape({layer.n}), random);
  const Tensor new_x(layer.dtype, layer.x.view().shape);
  mhc_post(layer.x, h_res, h_out, h_post, new_x);
  const std::vector<double> new_values = new_x.values();

  bool fused = random.one_in(2);
  expect_results(
      random, wanted_from(layer, new_x), [&](std::vector<Tensor>& out, const Context& context) {
        const MhcCoefficients coefficients = coefficients_in(out, layer);
        fused = !fused;
        if (!fused)
          return mhc_pre(new_x, layer.parameters(), out[0], coefficients, layer.options, context);
        Tensor streams(layer.dtype, new_x.view().shape, random, Tensor::Use::output);
        const bool in_place = random.one_in(2);
        if (in_place) streams.assign(layer.x.values());
        mhc_post_pre(in_place ? streams : layer.x, h_res, h_out, h_post, layer.parameters(),
                     streams, out[0], coefficients, layer.options, context);
        EXPECT_TRUE(identical(streams.values(), new_values));
        EXPECT_TRUE(streams.gaps_are_intact());
      });
}

/// The incoming gradients are of about `size`.
void check_backward(Random& random, const Layer& layer, double size = 1) {
  const Tensor projection(f32, layer.shape({layer.mixes + 1}));
  mhc_coefficients(layer.x, layer.parameters(), {.projection = projection}, layer.options);
  synchronize();

  const auto gradient = [&](DType dtype, const Dims& tail) {
    Tensor tensor(dtype, layer.shape(tail), random);
    tensor.fill([&](int64_t) { return size * random.normal(); });
    return tensor;
  };
  const Tensor grad_x = gradient(layer.dtype, {layer.n, layer.width});
  const Tensor h_in = gradient(layer.dtype, {layer.width});
  const Tensor h_pre = gradient(f32, {layer.n});
  const Tensor h_post = gradient(f32, {layer.n});
  const Tensor h_res = gradient(f32, {layer.n, layer.n});
  const auto mostly = [&](const Tensor& tensor, bool allowed = true) {
    return allowed && !random.one_in(4) ? std::optional<TensorView>(tensor) : std::nullopt;
  };
  const MhcIncomingGradients grad{mostly(grad_x), mostly(h_in), mostly(h_pre),
                                  mostly(h_post, !layer.is_head()),
                                  mostly(h_res, !layer.is_head())};

  const auto want =
      mhc::backward_reference({grad, {layer.x, layer.parameters(), layer.options}, projection});
  std::vector<Wanted> wanted{{layer.dtype, grad_x.view().shape, projected(want.x)},
                             {f32, layer.scale.view().shape, projected(want.scale)},
                             {f32, layer.bias.view().shape, projected(want.bias)}};
  const bool with_weight = product(layer.tokens) > 100 || !random.one_in(5);
  if (with_weight) wanted.push_back({f32, layer.weight.view().shape, projected(want.weight)});
  expect_results(random, wanted, [&](std::vector<Tensor>& out, const Context& context) {
    MhcIncomingGradients incoming = grad;
    if (grad.x && random.one_in(2)) {
      out[0].assign(grad_x.values());
      incoming.x = out[0];
    }
    const auto weight = with_weight ? std::optional(out[3].view()) : std::nullopt;
    mhc_pre_backward(incoming, layer.x, layer.parameters(), projection,
                     {out[0], weight, out[1], out[2]}, layer.options, context);
  });
}

void check_all(Random& random, const Layer& layer) {
  SCOPED_TRACE(text(layer.dtype, ' ', layer.x.view().shape, ", ", layer.mixes, " mixes"));
  check_forward(random, layer);
  check_post_pre(random, layer, random.one_in(4));
  check_backward(random, layer);
}

TEST_P(MhcPre, MatchesReference) {
  int64_t turn = 0;
  for_each_seed(16, [&](Random& random) {
    const int64_t n = (turn++ % 8) + 1;
    check_all(random, {random, random.shape(2, 30), n, random.size(160 / n), random.one_in(4)});
  });
}

TEST_P(MhcPre, MatchesReferenceOnEveryKernel) {
  for_each_dtype_and_alignment([](Random& random) { check_all(random, {random, {5}, 4, 32}); });
}

TEST_P(MhcPre, MatchesReferenceOnLongRowsAndManyTokens) {
  for_each_seed(2, [](Random& random) {
    check_all(random, {random, {random.pick({1, 6})}, 2, 1101, random.one_in(2)});
    check_all(random, {random, {290}, 2, 7});
  });
}

TEST_P(MhcPre, GivesZeroForAnEmptySum) {
  for_each_seed(2, [](Random& random) {
    check_all(random, {random, {0}, 4, 9});
    check_all(random, {random, {3}, 4, 0});
  });
}

TEST_P(MhcPre, NormalisesTokensWhoseSquaresDoNotFitFloat32) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    Random random(0);
    random.layout = Layout::aligned;
    random.dtype = dtype;
    Layer layer(random, {3}, 4, 40);
    layer.options.norm_eps = 0;
    layer.x.fill(
        [&](int64_t i) { return random.normal() * std::array{1e25, 1.0, 1e-25}[i / 160]; });
    check_forward(random, layer);
    check_backward(random, layer);
  }
}

TEST_P(MhcPre, NormalisesTokensAtTheEndsOfTheRange) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    Random random(0);
    random.dtype = dtype;
    Layer layer(random, {4}, 2, 20);
    layer.options.norm_eps = 0;
    layer.x.fill(
        [&](int64_t i) { return random.normal() * std::array{2e37, 1e-37, 1.0, 0.0}[i / 40]; });
    layer.x.set(90, INFINITY);
    for (const double size : {30.0, 1e-5}) {  // so that products overflow, and vanish
      layer.weight.fill([&](int64_t) { return size * random.normal(); });
      check_forward(random, layer);
    }
  }
}

// The gradient of h_pre is past float32's range; flat gates bring those of the parameters back.
TEST_P(MhcPre, DifferentiatesTokensAtTheTopOfTheRange) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    Random random(0);
    random.dtype = dtype;
    Layer layer(random, {3}, 4, 1100);
    layer.x.fill([&](int64_t i) { return random.normal() * (i / 4400 == 1 ? 1 : 3e37); });
    layer.bias.fill([&](int64_t i) { return i < 4 ? -8 : random.normal(); });
    layer.scale.fill([](int64_t) { return 0.5; });
    for (int turn = 0; turn < 3; ++turn) check_backward(random, layer);  // some lack grad.h_in
  }
}

// The gradient of h_pre vanishes in float32, and the normalisation brings it back into that of x.
TEST_P(MhcPre, DifferentiatesTokensWhoseProductsWithTheGradientVanish) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    Random random(0);
    random.dtype = dtype;
    Layer layer(random, {3}, 4, 40);
    layer.options.norm_eps = 0;
    layer.x.fill([&](int64_t) { return 1e-25 * random.normal(); });
    const Tensor projection(f32, {3, layer.mixes + 1});
    mhc_coefficients(layer.x, layer.parameters(), {.projection = projection}, layer.options);
    synchronize();
    Tensor h_in(dtype, {3, 40}, random);
    h_in.fill([&](int64_t) { return 1e-25 * random.normal(); });
    const MhcIncomingGradients grad{.h_in = h_in};
    const auto want =
        mhc::backward_reference({grad, {layer.x, layer.parameters(), layer.options}, projection});
    const Tensor scale(f32, {3});
    const Tensor bias(f32, {layer.mixes});
    expect_result(random, dtype, layer.x.view().shape, projected(want.x),
                  [&](Tensor& out, const Context& context) {
                    mhc_pre_backward(grad, layer.x, layer.parameters(), projection,
                                     {out, std::nullopt, scale, bias}, layer.options, context);
                  });
  }
}

TEST_P(MhcPre, KeepsNanToItsToken) {
  Random random(0);
  random.layout = Layout::aligned;
  Layer layer(random, {6}, 4, 40);
  layer.x.set(200, NAN);
  check_all(random, layer);
}

/// A layer that tiles take. Its inputs are not broadcast, so each value can be set.
Layer tile_layer(Random& random, int64_t tokens, int64_t n, int64_t width) {
  random.layout = Layout::shifted;
  Layer layer(random, {tokens}, n, width);
  EXPECT_TRUE(mhc::suits_amx({{tokens, n, width}, layer.mixes}));
  layer.options.iters = 1;
  return layer;
}

void for_each_dtype(const std::function<void(Random&)>& body) {
  for (const DType dtype : {f32, DType::float16, DType::bfloat16}) {
    Random random(0);
    random.dtype = dtype;
    body(random);
  }
}

// Tokens, mixes and columns on both sides of 16 and 32, in any layout.
TEST_P(MhcPreOnTiles, MatchesReferenceAtTheEdgesOfTiles) {
  int64_t turn = 0;
  for_each_seed(18, [&](Random& random) {
    random.dtype = std::array{f32, DType::float16, DType::bfloat16}[turn / 6];
    const int64_t n = (turn++ % 6) + 3;
    const Dims tokens = random.pick<Dims>({{32}, {33}, {47}, {3, 16}, {7, 7}, {63}});
    check_all(random, {random, tokens, n, random.pick({1, 15, 16, 17, 31, 32, 33, 65})});
  });
}

TEST_P(MhcPreOnTiles, MatchesReferenceOnSeveralPiecesBlocksAndParts) {
  for_each_dtype([](Random& random) {
    check_all(random, tile_layer(random, 33, 3, 530));
    check_all(random, tile_layer(random, 257 + 128, 3, 9));
  });
  Random random(0);
  check_all(random, tile_layer(random, 32, 4, 0));
  random.dtype = DType::bfloat16;
  check_forward(random, tile_layer(random, 258, 3, 513));  // two workers get a block each
}

// Two streams cancel in the second piece, and would swallow the first piece's sum if they met it.
TEST_P(MhcPreOnTiles, SumsAPieceOnItsOwnOnAnyNumberOfThreads) {
  Random random(0);
  Tensor x(f32, {32, 3, 1024});
  x.fill([](int64_t) { return 1; });
  Tensor weight(f32, {15, 3 * 1024});
  weight.fill([](int64_t i) { return i == 0 ? 1 : 0; });
  weight.set(512, 0x1p60);
  weight.set(1024 + 512, -0x1p60);
  const Tensor scale(f32, {3}, {1, 1, 1});
  const Tensor bias(f32, {15}, std::vector(15, 0.0));
  for_each_schedule(random, [&](const Context& context) {
    const Tensor h_pre(f32, {32, 3});
    mhc_coefficients(x, {weight, scale, bias}, {.h_pre = h_pre.view()}, {}, context);
    EXPECT_NEAR(h_pre.values()[0], 1 / (1 + std::exp(-1.0)), 1e-5);
  });
}

// Random signs would let a missing term hide. Here every value's later terms are large and
// positive.
TEST_P(MhcPreOnTiles, LosesNoTerm) {
  for_each_dtype([](Random& random) {
    Layer layer = tile_layer(random, 32, 4, 3);
    const auto value = [&](int64_t) {
      return 1 + 0x1.cp-9 + std::ldexp(random.between(48, 63), -24);
    };
    layer.x.fill(value);
    layer.weight.fill([&](int64_t i) { return value(i) / 16; });
    check_all(random, layer);
  });
}

// Subnormal values, values whose later terms are subnormal, and products that are.
TEST_P(MhcPreOnTiles, KeepsWhatTilesWouldFlush) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    for (const auto& [x, weight] : {std::pair{0x1p-126, 0x1p100},
                                    {0x1p100, 0x1p-126},
                                    {0x1p-115, 0x1p100},
                                    {0x1p100, 0x1p-115},
                                    {0x1p-60, 0x1p-58}}) {
      SCOPED_TRACE(text(dtype, ", x of ", x, ", weight of ", weight));
      Random random(0);
      random.dtype = dtype;
      Layer layer = tile_layer(random, 33, 3, 5);
      layer.options.norm_eps = x < 0x1p-100 ? 1 : 0;
      const auto near = [&](double size) {
        return size * (random.one_in(2) ? 0.001 : -0.001) *
               static_cast<double>(random.between(500, 1500));
      };
      layer.x.fill([&](int64_t) { return near(x); });
      layer.weight.fill([&](int64_t) { return near(weight); });
      check_forward(random, layer);
    }
  }
}

TEST_P(MhcPreOnTiles, KeepsGradientsThatTilesWouldFlush) {
  for (const DType dtype : {f32, DType::bfloat16}) {
    Random random(0);
    random.dtype = dtype;
    Layer layer = tile_layer(random, 70, 3, 5);
    for (int turn = 0; turn < 3; ++turn) check_backward(random, layer, 0x1p-112);
    layer.options.norm_eps = 1;
    layer.x.fill([&](int64_t) { return 0x1p-126 * random.normal(); });
    for (int turn = 0; turn < 3; ++turn) check_backward(random, layer, 0x1p60);
  }
}

/// The projection, and the gradients of x and the weight if h_pre's is `grad`.
std::vector<std::vector<double>> results_on(const char* isa, const Layer& layer,
                                            const Tensor& grad) {
  test_switches::machine().isa = cpu::supported_isa_named(isa, "isa");
  const Tensor projection(f32, layer.shape({layer.mixes + 1}));
  const Tensor x(layer.dtype, layer.x.view().shape);
  const Tensor weight(f32, layer.weight.view().shape);
  const Tensor scale(f32, {3});
  const Tensor bias(f32, {layer.mixes});
  mhc_coefficients(layer.x, layer.parameters(), {.projection = projection}, layer.options);
  mhc_pre_backward({.h_pre = grad}, layer.x, layer.parameters(), projection,
                   {x, weight, scale, bias}, layer.options);
  return {projection.values(), x.values(), weight.values()};
}

TEST_P(MhcPreOnTiles, HasInfAndNanWhereVectorsDo) {
  for_each_dtype([](Random& random) {
    for (const int spoiled : {0, 1, 2}) {
      for (const double value : {HUGE_VAL, double{NAN}}) {
        SCOPED_TRACE(text(*random.dtype, ", ", value, " in input ", spoiled));
        Layer layer = tile_layer(random, 40, 4, 9);
        Tensor grad = normal_tensor(f32, {40, 4}, random);
        std::array{&layer.x, &layer.weight, &grad}[spoiled]->set(39, value);
        auto want = results_on("avx512_bf16", layer, grad);
        auto got = results_on("amx", layer, grad);
        for (std::size_t i = 0; i < got.size(); ++i) {
          for (auto* values : {&got[i], &want[i]}) {
            std::ranges::replace_if(*values, [](double v) { return std::isfinite(v); }, 0);
          }
          EXPECT_TRUE(identical(got[i], want[i])) << "result " << i;
        }
      }
    }
  });
}

// Each value is just under a power of two, so its first term is larger and its second negative.
TEST_P(MhcPreOnTiles, OverflowsOnlyWhereVectorsDo) {
  for (const auto& [x, weight] : {std::pair{0x1p-30, 0x1p128}, {0x1p70, 0x1p70}}) {
    Random random(0);
    random.dtype = f32;
    Layer layer = tile_layer(random, 32, 4, 1);
    const Tensor grad = normal_tensor(f32, {32, 4}, random);
    layer.options.norm_eps = 1;
    layer.x.fill([&](int64_t) { return x * (1 - 0x1p-10); });
    layer.weight.fill([&](int64_t) { return weight * (1 - 0x1p-10); });
    const std::vector<double> want = results_on("avx512_bf16", layer, grad)[0];
    EXPECT_EQ(std::isinf(want[0]), x > 1);
    EXPECT_TRUE(identical(results_on("amx", layer, grad)[0], want));
  }
}

// Tiles and vectors add in different orders, so their bits tell which of them multiplied.
TEST_P(MhcPreOnTiles, ATokenThatTilesRefuseChangesNoOther) {
  Random random(0);
  random.dtype = DType::bfloat16;
  Layer layer = tile_layer(random, 32, 4, 40);
  const Tensor grad = normal_tensor(f32, {32, 4}, random);
  std::vector<double> before = results_on("amx", layer, grad)[0];
  EXPECT_FALSE(identical(before, results_on("avx512_bf16", layer, grad)[0]));
  layer.x.set((31 * 160) + 7, NAN);
  std::fill(before.end() - 25, before.end(), NAN);
  EXPECT_TRUE(identical(results_on("amx", layer, grad)[0], before));
}

TEST_P(MhcPreOnGpu, MatchesReferenceOnEveryKernel) {
  for_each_dtype_and_alignment([](Random& random) {
    check_post_pre(random, {random, {19}, 4, 40});
    check_backward(random, {random, {9}, 5, 40});
  });
}

// A round of two steps to each split, and then two rounds of four, each with its post step.
TEST_P(MhcPreOnGpu, MatchesReferenceOnRowsOfManyRounds) {
  Random random(0);
  random.layout = Layout::aligned;
  for (const auto& [dtype, width] : {std::pair{DType::bfloat16, 4104}, {f32, 8196}}) {
    random.dtype = dtype;
    check_post_pre(random, {random, {2}, 4, width, /*head=*/true});
  }
}

TEST_P(MhcPreOnGpu, MatchesReferenceOnSeveralTilesOfTokens) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  Layer layer(random, {261}, 4, 8);
  layer.options.iters = 1;
  check_post_pre(random, layer);
  check_backward(random, layer);
}

TEST_P(MhcPreOnGpu, AlignmentChangesNoBit) {
  std::vector<std::vector<double>> aligned;
  for_each_dtype_and_alignment([&](Random& chosen) {
    Random random(0);
    random.dtype = chosen.dtype;
    random.layout = chosen.layout;
    const Layer layer(random, {10}, 4, 72);
    const Tensor grad = normal_tensor(layer.dtype, layer.shape({layer.width}), random);
    const Tensor grad_h_res = normal_tensor(f32, layer.shape({4, 4}), random);
    const auto like = [&](const Tensor& model) {
      return Tensor(model.view().dtype, model.view().shape, random, Tensor::Use::output);
    };
    const Tensor projection(f32, layer.shape({layer.mixes + 1}));
    const Tensor out[] = {like(grad), like(layer.x), like(layer.weight), like(layer.scale),
                          like(layer.bias)};
    mhc_pre(layer.x, layer.parameters(), out[0], {.projection = projection});
    mhc_pre_backward({.h_in = grad, .h_res = grad_h_res}, layer.x, layer.parameters(), projection,
                     {out[1], out[2], out[3], out[4]});
    aligned.resize(std::size(out));
    for (std::size_t i = 0; i < aligned.size(); ++i) {
      if (random.layout == Layout::aligned) {
        aligned[i] = out[i].values();
      } else {
        EXPECT_TRUE(identical(out[i].values(), aligned[i]));
      }
    }
  });
}

TEST(MhcPreErrors, NameTheCause) {
  Random random(0);
  random.layout = Layout::aligned;
  const Layer layer(random, {2}, 4, 8);
  const Layer head(random, {2}, 4, 8, /*head=*/true);
  const Layer wide(random, {2}, 9, 8);
  const Tensor gates(f32, {2, 4});
  const auto error = [](const Layer& owner, const TensorView& x, const MhcCoefficients& out,
                        const MhcOptions& options = {}) {
    return message_of<ValueError>([&] { mhc_coefficients(x, owner.parameters(), out, options); });
  };
  EXPECT_EQ(error(wide, wide.x, {}),
            "mhc_coefficients: x must have shape [..., n, D] with n from 1 to 8, got [2, 9, 8]");
  EXPECT_EQ(error(wide, layer.x, {}),
            "mhc_coefficients: weight must have shape [24, 32], or [4, 32] for h_pre alone, to "
            "match x [2, 4, 8], got [99, 72]");
  EXPECT_EQ(error(head, head.x, {.h_post = gates}),
            "mhc_coefficients: out.h_post must be absent, since weight [4, 32] gives h_pre alone");
  EXPECT_EQ(error(layer, layer.x, {}, {.iters = 0}),
            "mhc_coefficients: iters must be in [1, 1000], got 0");
  EXPECT_NE(error(layer, layer.x, {.h_pre = gates, .h_post = gates}).find("out.h_post"),
            std::string::npos);
}

}  // namespace
}  // namespace tilewright::test
