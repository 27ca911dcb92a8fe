// mx_grouped_matmul and mx_experts, forward and backward.
#include "ops/mx/experts/cuda/route_slots.h"
#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/round_plan.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Grouped);
TILEWRIGHT_KERNEL_SUITE(Experts);
TILEWRIGHT_GPU_SUITE(GroupsOnGpu, cuda::Tier::portable);
TILEWRIGHT_GPU_SUITE(GroupsOnHopper, cuda::Tier::hopper);

/// Tensor cores truncate, and so may lose a last place of the sum at each step of 16.
Array<Sum> with_slack(Array<Sum> want, int64_t depth, double on_cpu = 1) {
  const double slack = on_gpu() ? 2 + (static_cast<double>(depth) / 64) : on_cpu;
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude *= slack;
  return want;
}

/// A gradient must not depend on whether the other one is wanted.
template <class Gradients, class Run>
void expect_gradient(Random& random, const Dims& shape, const Array<Sum>& want,
                     const Dims& other_shape, bool is_first, Run run) {
  expect_result(
      random, random.float_dtype(), shape, want, [&](Tensor& out, const Context& context) {
        const Tensor spare(DType::float32, other_shape);
        const auto other = random.one_in(2) ? std::optional(spare.view()) : std::nullopt;
        run(is_first ? Gradients{out.view(), other} : Gradients{other, out.view()}, context);
        synchronize();
      });
}

Tensor index_tensor(const Dims& shape, Random& random) {
  return {random.pick({DType::int32, DType::int64}), shape, random, Tensor::Use::output};
}

void check_grouped(Random& random, const std::vector<int64_t>& sizes, int64_t n, int64_t k,
                   std::optional<MXFormat> format = std::nullopt) {
  const MXFormat of_b = format.value_or(random_weight_format(random));
  const MXFormat of_a = random_activation_format(random);
  const bool is_packed = random.one_in(3);
  k = allowed_length_from(of_b, is_packed ? allowed_length_from(of_a, k) : k);
  const int64_t groups = std::ssize(sizes);
  Tensor offsets = index_tensor({groups + 1}, random);
  int64_t m = random.pick({0, 0, 3});
  offsets.set(0, static_cast<double>(m));
  for (int64_t e = 0; const int64_t size : sizes) offsets.set(++e, static_cast<double>(m += size));
  m += random.pick({0, 0, 2});
  SCOPED_TRACE(text(groups, " groups, ", m, " x ", n, " x ", k, ", ", mx::name_of(of_b)));

  Packed b = random_packed(of_b, {groups, n}, k, random);
  now_and_then_a_nan_scale(b, random, 8);
  const Packed packed = random_packed(of_a, {m}, is_packed ? k : 0, random);
  const Tensor plain = normal_tensor(random.float_dtype(), {m, k}, random);
  const Tensor bias = normal_tensor(random.float_dtype(), {groups, n}, random);
  const mx::MatmulInputs product{
      is_packed ? mx::Activations(MXTensor(packed.view)) : mx::Activations(TensorView(plain)),
      b.view,
      {.bias = random.one_in(2) ? std::optional<TensorView>(bias) : std::nullopt}};
  expect_result(random, random.one_in(2) ? DType::float32 : random.float_dtype(), {m, n},
                with_slack(mx::grouped_reference({product, offsets}), k),
                [&](Tensor& out, const Context& context) {
                  std::visit(
                      [&](const auto& a) {
                        mx_grouped_matmul(a, b.view, offsets, out, product.options, context);
                      },
                      product.a);
                });
  if (forces_hopper_tile()) return;  // The backward product has no such tiles.

  const Tensor grad = normal_tensor(random.float_dtype(), {m, n}, random);
  const mx::ReferenceGradients want = mx::grouped_backward_reference(grad, b.view, offsets);
  const auto run = [&](const MatmulGradients& out, const Context& context) {
    mx_grouped_matmul_backward(grad, b.view, offsets, out, context);
  };
  expect_gradient<MatmulGradients>(random, {m, k}, with_slack(want.a, n, 2), {groups, n}, true,
                                   run);
  expect_gradient<MatmulGradients>(random, {groups, n}, want.bias, {m, k}, false, run);
}

/// While it lives, the CPU's rounds are as short as they get.
class SmallRounds {
 public:
  SmallRounds() = default;
  SmallRounds(const SmallRounds&) = delete;
  SmallRounds& operator=(const SmallRounds&) = delete;
  ~SmallRounds() { test_switches::short_rounds = saved_; }

 private:
  bool saved_ = std::exchange(test_switches::short_rounds, true);
};

TEST_P(Grouped, MatchesReference) {
  for_each_seed(40, [](Random& random) {
    std::vector<int64_t> sizes(static_cast<std::size_t>(random.size(5)));
    for (int64_t& size : sizes) size = random.one_in(3) ? 0 : random.size(20);
    check_grouped(random, sizes, random.size(50), random.size(100));
  });
}

TEST_P(Grouped, MatchesReferenceAcrossTilesAndRounds) {
  const SmallRounds small_rounds;
  Random random(0);
  check_grouped(random, {1, 0, 1025, 9, 130}, 3, 5);
  check_grouped(random, {2, 0, 1}, 1550, 3);
  check_grouped(random, {9, 1}, 200, 7);
  check_grouped(random, {10, 0, 2}, 5, 4130);
  random.dtype = DType::bfloat16;  // which some bands read where it lies
  for (int turn = 0; turn < 4; ++turn) check_grouped(random, {1, 0, 300, 30}, 3, 32);
}

TEST_P(Grouped, RefusesBadOffsets) {
  Random random(0);
  const Packed b = random_packed(MXFormat::e2m1, {2, 3}, 8, random);
  const Tensor a = normal_tensor(DType::float32, {4, 8}, random);
  const Tensor grad = normal_tensor(DType::float32, {4, 3}, random);
  const Tensor out(DType::float32, {4, 3});
  const Tensor out_a(DType::float32, {4, 8});
  const auto expect_refused = [&](const std::vector<double>& values, const char* message) {
    const Tensor offsets(DType::int64, {3}, values);
    EXPECT_EQ(message_of<IndexError>([&] {
                mx_grouped_matmul(a, b.view, offsets, out);
                synchronize();
              }),
              text("mx_grouped_matmul: ", message));
    EXPECT_EQ(message_of<IndexError>([&] {
                mx_grouped_matmul_backward(grad, b.view, offsets, {.a = out_a.view()});
                synchronize();
              }),
              text("mx_grouped_matmul_backward: ", message));
  };
  expect_refused({-1, 2, 4}, "offsets[0] must be in [0, 5), got -1");
  expect_refused({0, 3, 2}, "offsets[2] must be in [3, 5), got 2");
  expect_refused({0, 2, 5}, "offsets[2] must be in [2, 5), got 5");
  if (on_gpu()) return;
  for (const double value : out.values()) EXPECT_TRUE(std::isnan(value));
}

/// Rows `first`, `first` + `step` and so on of each expert.
TensorView some_rows(TensorView view, int64_t first, int64_t step, int64_t count) {
  if (element_count(view) > 0) {
    view.data = advanced(view.data, first * view.strides[1] * size_of(view.dtype));
  }
  view.shape[1] = count;
  view.strides[1] *= step;
  return view;
}

struct Sizes {
  Dims tokens;
  int64_t slots;
  int64_t experts;
  int64_t width;
  int64_t inner;
};

void check_experts(Random& random, Sizes sizes, std::optional<MXFormat> format = std::nullopt) {
  const MXFormat of_gate_up = format.value_or(random_weight_format(random));
  const MXFormat of_down = format.value_or(random_weight_format(random));
  sizes.width = allowed_length_from(of_gate_up, sizes.width);
  sizes.inner = allowed_length_from(of_down, sizes.inner);
  const int64_t held = sizes.experts;
  const int64_t inner = sizes.inner;
  SCOPED_TRACE(text(sizes.tokens, " tokens, ", sizes.slots, " slots, ", held, " experts of ", inner,
                    " x ", sizes.width, ", ", mx::name_of(of_gate_up), " and ",
                    mx::name_of(of_down)));
  Packed gate_up = random_packed(of_gate_up, {held, 2 * inner}, sizes.width, random);
  Packed down = random_packed(of_down, {held, sizes.width}, inner, random);
  now_and_then_a_nan_scale(random.one_in(2) ? gate_up : down, random, 8);
  const Tensor gate_up_bias = normal_tensor(random.float_dtype(), {held, 2 * inner}, random);
  const Tensor down_bias = normal_tensor(random.float_dtype(), {held, sizes.width}, random);

  const bool interleaved = random.one_in(2);
  const auto half = [&](const TensorView& view, int64_t which) {
    return interleaved ? some_rows(view, which, 2, inner)
                       : some_rows(view, which * inner, 1, inner);
  };
  // Of these, only the tensor scales are used, so that gate and up each have their own.
  const std::array own{random_packed(of_gate_up, {held, inner}, 0, random),
                       random_packed(of_gate_up, {held, inner}, 0, random)};
  const auto matrix = [&](int which) {
    return MXTensor{half(gate_up.data, which), half(gate_up.scale, which), of_gate_up, sizes.width,
                    own[static_cast<std::size_t>(which)].view.tensor_scale};
  };
  const auto perhaps = [&](const TensorView& bias) {
    return random.one_in(3) ? std::nullopt : std::optional(bias);
  };
  const int64_t first = random.pick({0, 0, 2});
  const int64_t total = std::max<int64_t>(first + held + random.pick({0, 0, 1}), 1);
  const MXExperts experts{
      .gate = matrix(0),
      .up = matrix(1),
      .down = down.view,
      .gate_bias = perhaps(half(gate_up_bias, 0)),
      .up_bias = perhaps(half(gate_up_bias, 1)),
      .down_bias = perhaps(down_bias),
      .activation = random.pick<GatedActivation>({{}, {1.702F, 7, 1}, {1, 0.5F, 0}}),
      .first_expert = first,
      .total_experts = total};

  const Dims x_shape = appended(sizes.tokens, sizes.width);
  const Dims slots = appended(sizes.tokens, sizes.slots);
  const Tensor x = normal_tensor(random.float_dtype(), x_shape, random);
  const Tensor weight = normal_tensor(random.float_dtype(), slots, random);
  Tensor index = index_tensor(slots, random);
  index.fill([&](int64_t) {  // uneven, with repeats within a token
    return static_cast<double>(random.between(random.between(0, total - 1), total - 1));
  });

  const mx::ExpertsInputs inputs{x, index, weight, experts};
  const int64_t depth = std::max(sizes.width, inner);
  expect_result(random, random.pick({DType::float32, DType::bfloat16}), x_shape,
                with_slack(mx::experts_reference(inputs), depth),
                [&](Tensor& out, const Context& context) {
                  mx_experts(x, index, weight, experts, out, Precision::exact, context);
                });
  if (forces_hopper_tile()) return;  // Other tests see the backward pass on that tier.

  const Tensor grad = normal_tensor(x.view().dtype, x_shape, random);
  const mx::ReferenceExpertGradients want = mx::experts_backward_reference(grad, inputs);
  const auto run = [&](const ExpertGradients& out, const Context& context) {
    mx_experts_backward(grad, x, index, weight, experts, out, context);
  };
  expect_gradient<ExpertGradients>(random, x_shape, with_slack(want.x, depth), slots, true, run);
  expect_gradient<ExpertGradients>(random, slots, with_slack(want.weight, depth), x_shape, false,
                                   run);
}

TEST_P(Experts, MatchesReference) {
  for_each_seed(on_gpu() ? 20 : 40, [](Random& random) {
    check_experts(random, {random.shape(2, 16), random.size(3), random.size(4), random.size(70),
                           random.size(40)});
  });
}

TEST_P(Experts, MatchesReferenceAcrossTilesAndRounds) {
  const SmallRounds small_rounds;
  Random random(0);
  random.dtype = DType::float32;
  check_experts(random, {{on_gpu() ? 175 : 600}, 3, 5, 3, 2});
  check_experts(random, {{2}, 2, 2, 3, 800});
  check_experts(random, {{14}, 2, 2, 530, 3});
  check_experts(random, {{14}, 2, 2, 5, 110});
  random.dtype = DType::bfloat16;  // whose engine lays the sums of gate and up side by side
  check_experts(random, {{40}, 2, 2, 530, 3});
  check_experts(random, {{40}, 2, 2, 5, 150});
}

/// One expert whose three matrices are a single 1.
struct Identity {
  Tensor data{DType::uint8, {1, 1, 1}, {2}};
  Tensor scale{DType::uint8, {1, 1, 1}, {127}};
  MXTensor one{data, scale, MXFormat::e2m1, 1};
  MXExperts experts{one, one, one};
};

// With alpha 0 the sigmoid is a half, so hidden = min(x, 2) * (clamp(x, -2, 2) + 1) / 2.
TEST_P(Experts, LimitsValuesAndPassesTheGradientAtTheLimit) {
  Identity block;
  block.experts.activation = {.alpha = 0, .limit = 2, .up_offset = 1};
  const Tensor x(DType::float32, {6, 1}, {1, 2, 3, -2, -3, NAN});
  const Tensor index(DType::int32, {6, 1}, std::vector(6, 0.0));
  const Tensor ones(DType::float32, {6, 1}, std::vector(6, 1.0));
  const Tensor out(DType::float32, {6, 1});
  mx_experts(x, index, ones, block.experts, out);
  EXPECT_TRUE(identical(out.values(), {1, 3, 3, 1, 1.5, NAN}));
  mx_experts_backward(ones, x, index, ones, block.experts, {.x = out.view()});
  EXPECT_TRUE(identical(out.values(), {1.5, 2.5, 0, -1.5, -0.5, NAN}));
}

TEST_P(Experts, AddsSlotsInOrderAndIgnoresThoseHeldElsewhere) {
  Identity block;
  block.experts.activation = {.alpha = 0};
  block.experts.total_experts = 2;
  const Tensor x(DType::float32, {2, 1}, {2, 2});
  const Tensor index(DType::int32, {2, 4}, {0, 0, 0, 1, 1, 0, 0, 0});
  const Tensor weight(DType::float32, {2, 4}, {0x1p30, -0x1p30, 1, NAN, NAN, 1, 0x1p30, -0x1p30});
  const Tensor out(DType::float32, {2, 1});
  mx_experts(x, index, weight, block.experts, out);
  EXPECT_TRUE(identical(out.values(), {2, 0}));
}

TEST_P(Experts, RefusesABadIndex) {
  Identity block;
  block.experts.total_experts = 3;
  const Tensor x(DType::float32, {2, 1}, {1, 1});
  const Tensor out(DType::float32, {2, 1});
  for (const double bad : {-1, 3}) {
    const Tensor index(DType::int64, {2, 1}, {2, bad});
    EXPECT_EQ(message_of<IndexError>([&] {
                mx_experts(x, index, x, block.experts, out);
                synchronize();
              }),
              text("mx_experts: index[1, 0] must be in [0, 3), got ", bad));
  }
}

// Groups of more than a tile, K in parts, and rounds that end in the middle of a group.
TEST_P(GroupsOnGpu, EveryTileMatchesReference) {
  Random random(0);
  for (int tile = 0; tile < std::ssize(mx::on_cuda::portable_tiles); ++tile) {
    const int64_t tokens = mx::on_cuda::portable_tile(tile).tokens;
    random.layout = tile % 2 == 0 ? Layout::any : Layout::aligned;
    random.dtype = std::array{DType::float16, DType::bfloat16, DType::float32}[tile % 3];
    test_switches::forced_tile = {tile, 1};
    check_grouped(random, {2, 0, tokens + 1}, 5, 64);
    check_experts(random, {{(tokens / 2) + 3}, 2, 2, 9, 6});
    random.dtype = tile % 2 == 0 ? DType::bfloat16 : DType::float32;
    test_switches::forced_tile = {tile, 2, 4};
    check_grouped(random, {1, 0, 5}, 3, 288);
    check_experts(random, {{3}, 2, 2, tile % 2 == 0 ? 288 : 4, tile % 2 == 0 ? 4 : 288});
  }
  test_switches::forced_tile.reset();
}

TEST_P(GroupsOnGpu, TakesMoreGroupsThanABlockHasThreadsOrCounters) {
  Random random(0);
  random.dtype = DType::bfloat16;
  std::vector<int64_t> sizes(mx::on_cuda::list_threads + 9);
  for (int64_t& size : sizes) size = random.one_in(60) ? 1 : 0;
  sizes.back() = 2;
  check_grouped(random, sizes, 1, 2);
  check_experts(random, {{2}, 5, mx::on_cuda::shared_counters + 1, 2, 1});
  check_experts(random, {{2}, 5, mx::on_cuda::shared_counters, 1, 2});
}

TEST_P(GroupsOnGpu, SkipsWhatIsBadAndReportsTheFirstOnce) {
  Identity block;
  block.experts.activation = {.alpha = 0};
  const Tensor x(DType::float32, {4, 1}, {2, 2, 2, 2});
  const Tensor out(DType::float32, {4, 1});
  const Tensor index(DType::int64, {4, 1}, {0, 0x1p32, 0, -0x1p63});
  const Tensor offsets(DType::int64, {2}, {1, 0x1p32 + 2});
  for (const int64_t round_rows : {1, 4}) {
    test_switches::forced_tile = {0, 1, round_rows};
    mx_grouped_matmul(x, block.one, offsets, out);
    EXPECT_EQ(message_of<IndexError>(synchronize),
              "mx_grouped_matmul: offsets[1] must be in [1, 5), got 4294967298");
    EXPECT_TRUE(identical(out.values(), {0, 0, 0, 0}));
    mx_experts(x, index, x, block.experts, out);
    EXPECT_EQ(message_of<IndexError>(synchronize),
              "mx_experts: index[1, 0] must be in [0, 1), got 4294967296");
    EXPECT_TRUE(identical(out.values(), {4, 0, 4, 0}));
  }
  test_switches::forced_tile.reset();
}

// Bands of every width that a tile has, in products that are plain and gated.
TEST_P(GroupsOnHopper, EveryTileMatchesReference) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  for (int tile = 0; tile < std::ssize(mx::on_cuda::hopper_tiles); ++tile) {
    const mx::on_cuda::HopperTile& shape = mx::on_cuda::hopper_tile(tile);
    if (shape.folded) continue;
    SCOPED_TRACE(text("tile ", tile));
    std::vector<int64_t> sizes{shape.tokens + 2, 0, shape.width_step()};
    for (int full = shape.width_step(); full < shape.tokens; full += shape.width_step()) {
      sizes.push_back(full + 1);
    }
    test_switches::forced_tile = {tile, 1};
    check_grouped(random, sizes, 5, 160, shape.format);
    check_experts(random, {{(shape.tokens / 2) + 3}, 2, 2, 32, 32}, shape.format);
    check_experts(random, {{2}, 1, 2, 96, 160}, shape.format);
  }
  test_switches::forced_tile.reset();
}

// Clusters with spare bands, rows in no group, rounds that end within a group, and several terms.
TEST_P(GroupsOnHopper, SplitsKInEveryTile) {
  Random random(0);
  random.layout = Layout::aligned;
  for (int tile = 0; tile < std::ssize(mx::on_cuda::hopper_tiles); ++tile) {
    const mx::on_cuda::HopperTile& shape = mx::on_cuda::hopper_tile(tile);
    if (shape.folded) continue;
    SCOPED_TRACE(text("tile ", tile));
    const int64_t k = (shape.chunks * mx::on_cuda::chunk_size) + 32;
    test_switches::forced_tile = {tile, 2, 12};
    random.dtype = std::array{DType::float16, DType::float32}[tile % 2];
    check_grouped(random, {1, 0, 12}, 3, k, shape.format);
    random.dtype = DType::bfloat16;
    check_experts(random, {{2}, 1, 2, k, 32}, shape.format);
  }
  test_switches::forced_tile.reset();
}

TEST_P(GroupsOnHopper, ExpertsTakeSeveralRoundsInEveryDtype) {
  Random random(0);
  random.layout = Layout::aligned;
  test_switches::forced_tile = {2, 1, 6};
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    random.dtype = dtype;
    check_experts(random, {{8}, 2, 2, 64, 32}, MXFormat::e2m1);
  }
  test_switches::forced_tile.reset();
}

// Formats and layouts decide each product's tier, so an expert block may use both.
TEST_P(GroupsOnHopper, MatchesReferenceWithThePlansOwnChoices) {
  for_each_seed(12, [](Random& random) {
    random.layout = random.one_in(3) ? Layout::any : Layout::aligned;
    check_grouped(random, {random.size(9), 0, random.size(9)}, random.size(20),
                  32 * random.size(2));
    check_experts(random, {{random.size(5)},
                           random.size(2),
                           random.size(2),
                           32 * random.size(2),
                           32 * random.size(2)});
  });
}

TEST_P(GroupsOnHopper, SkipsWhatIsBad) {
  Random random(0);
  random.layout = Layout::aligned;
  const Packed b = random_packed(MXFormat::e2m1, {1, 32}, 32, random);
  const MXExperts experts{b.view, b.view, b.view};
  const Tensor x = normal_tensor(DType::bfloat16, {3, 32}, random);
  const Tensor out(DType::float32, {3, 32});
  const Tensor offsets(DType::int32, {2}, {1, 4});
  mx_grouped_matmul(x, b.view, offsets, out);
  EXPECT_EQ(message_of<IndexError>(synchronize),
            "mx_grouped_matmul: offsets[1] must be in [1, 4), got 4");
  EXPECT_TRUE(identical(out.values(), std::vector(96, 0.0)));

  const Tensor index(DType::int32, {3, 1}, {0, 1, 0});
  const Tensor ones(DType::float32, {3, 1}, {1, 1, 1});
  mx_experts(x, index, ones, experts, out);
  EXPECT_EQ(message_of<IndexError>(synchronize),
            "mx_experts: index[1, 0] must be in [0, 1), got 1");
  const Tensor valid(DType::int32, {3, 1}, {0, 0, 0});
  const Tensor without_second(DType::float32, {3, 1}, {1, 0, 1});
  EXPECT_TRUE(close(out.values(),
                    with_slack(mx::experts_reference({x, valid, without_second, experts}), 32),
                    DType::float32));
}

TEST(GroupedErrors, NameTheArgument) {
  Identity block;
  const Tensor x(DType::float32, {2, 1});
  const Tensor wide(DType::float32, {2, 2});
  const Tensor out(DType::float32, {2, 1});
  const Tensor index(DType::int32, {2, 1}, {0, 0});
  const Tensor offsets(DType::int32, {2}, {0, 2});
  const auto refusal = [](auto call) { return message_of<Error>(call); };

  EXPECT_EQ(refusal([&] { mx_grouped_matmul(wide, block.one, offsets, out); }),
            "mx_grouped_matmul: b must have shape [E, N, 2] to match a [2, 2], got [1, 1, 1]");
  EXPECT_EQ(refusal([&] { mx_grouped_matmul(x, block.one, index, out); }),
            "mx_grouped_matmul: offsets must have shape [2], one more than the groups of b "
            "[1, 1, 1], got [2, 1]");
  EXPECT_EQ(refusal([&] { mx_grouped_matmul(x, block.one, offsets, out, {.bias = x}); }),
            "mx_grouped_matmul: bias must have shape [1, 1] to match b [1, 1, 1], got [2, 1]");
  EXPECT_EQ(refusal([&] { mx_grouped_matmul(x, block.one, offsets, x); }),
            "mx_grouped_matmul: out must not share memory with a, got views that overlap");
  EXPECT_EQ(refusal([&] { mx_experts(x, index, wide, block.experts, out); }),
            "mx_experts: weight must have shape [2, 1] to match index [2, 1], got [2, 2]");
  EXPECT_EQ(refusal([&] { mx_experts(wide, index, x, block.experts, out); }),
            "mx_experts: gate must have shape [E, I, 2] to match x [2, 2], got [1, 1, 1]");
  EXPECT_EQ(refusal([&] { mx_experts(x, index, out, block.experts, out); }),
            "mx_experts: out must not share memory with weight, got views that overlap");
  block.experts.first_expert = 1;
  EXPECT_EQ(refusal([&] { mx_experts(x, index, x, block.experts, out); }),
            "mx_experts: first_expert must be in [0, 0] for 1 of 1 total_experts, got 1");
  block.experts.activation.limit = 0;
  EXPECT_EQ(refusal([&] { mx_experts_backward(x, x, index, x, block.experts, {}); }),
            "mx_experts_backward: limit must be above 0, or inf for none, got 0");
}

}  // namespace
}  // namespace tilewright::test
