#include "cuda/devices.h"
#include "ops/mx/matmul/cuda/plan.h"
#include "ops/mx/matmul/matmul_plan.h"
#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Matmul, cuda::Tier::hopper);
TILEWRIGHT_CPU_SUITE(ByteMatmul);
TILEWRIGHT_CPU_SUITE(CpuMatmul);
TILEWRIGHT_GPU_SUITE(PortableMatmul, cuda::Tier::portable);
TILEWRIGHT_GPU_SUITE(HopperMatmul, cuda::Tier::hopper);

void multiply_on_tile(const mx::MatmulInputs& inputs, const Tensor& out, mx::ForcedTile tile) {
  mx::forced_tile = tile;
  mx::matmul(inputs, out, {});
  mx::forced_tile.reset();
}

/// What a test leaves out is random.
struct Case {
  std::optional<MXFormat> format = std::nullopt;
  std::optional<mx::ForcedTile> tile = std::nullopt;
};

void check_matmul(Random& random, const Dims& rows, int64_t n, int64_t k, const Case& wanted = {}) {
  SCOPED_TRACE(text(rows, " x ", n, " x ", k));
  const MXFormat format = random.one_in(2) ? MXFormat::e2m1 : random.pick(all_formats);
  Packed b = random_packed(wanted.format.value_or(format), {n}, k, random);
  Packed packed = random_packed(random.pick(all_formats), rows, k, random);
  for (Packed* operand : {&b, &packed}) {
    const int64_t scales = element_count(operand->scale);
    if (scales > 0 && random.one_in(6))
      operand->scale.set(random.between(0, scales - 1), mx::nan_scale);
  }
  const Tensor plain = normal_tensor(random.float_dtype(), appended(rows, k), random);
  const Tensor bias = normal_tensor(random.float_dtype(), {n}, random);
  const mx::MatmulInputs inputs{
      random.one_in(2) ? mx::Activations(MXTensor(packed.view))
                       : mx::Activations(TensorView(plain)),
      b.view,
      {.bias = random.one_in(2) ? std::optional<TensorView>(bias) : std::nullopt}};
  Array<Sum> want = mx::matmul_reference(inputs);
  // Tensor cores truncate, and so may lose a last place of the sum at each step of 16 along K.
  const double slack = on_gpu() ? 2 + (static_cast<double>(k) / 64) : 1;
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude *= slack;
  expect_result(random, random.one_in(2) ? DType::float32 : random.float_dtype(), appended(rows, n),
                want, [&](Tensor& out, const Context& context) {
                  if (wanted.tile) return multiply_on_tile(inputs, out, *wanted.tile);
                  std::visit(
                      [&](const auto& a) { mx_matmul(a, inputs.b, out, inputs.options, context); },
                      inputs.a);
                });
}

/// The fewest that are not few, whatever the weights.
constexpr int64_t many_rows = mx::MatmulPlan::max_few_rows(MXFormat::e2m1) + 1;

TEST_P(Matmul, MatchesReferenceOnFewRows) {
  for_each_seed(100, [](Random& random) {
    check_matmul(random, random.shape(2, 12), random.size(60), random.size(300));
  });
}

TEST_P(Matmul, MatchesReferenceOnManyRows) {
  for_each_seed(50, [](Random& random) {
    check_matmul(random, {random.between(13, 70)}, random.size(50), random.size(130));
  });
}

TEST_P(Matmul, MatchesReferenceAcrossTiles) {
  for_each_seed(2, [](Random& random) {
    check_matmul(random, {random.between(3, 12)}, 7, random.between(8193, 8300));
    check_matmul(random, {random.between(1, 8)}, random.between(1537, 1600), 40);
    check_matmul(random, {many_rows - 1}, 3, 4200);
    check_matmul(random, {many_rows}, 13, random.between(513, 1100));
    check_matmul(random, {random.between(7, many_rows - 1)}, random.between(25, 60), 70);
    check_matmul(random, {2, random.between(65, 80)}, random.between(193, 220), 33);
  });
}

// One-hot activations pick each weight out on its own, on both paths and from both kinds of word.
TEST_P(Matmul, SeesEveryE2m1CodeAtEveryScale) {
  Tensor data(DType::uint8, {256, 16});
  Tensor scale(DType::uint8, {256, 1});
  data.fill(
      [](int64_t i) { return static_cast<double>(((i * 2) % 16) + (((i * 2) + 1) % 16 * 16)); });
  scale.fill([](int64_t i) { return static_cast<double>(i); });
  const MXTensor b{data, scale, MXFormat::e2m1};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int64_t m : {8, 32}) {
      Tensor a(dtype, {m, 32});
      a.fill([](int64_t i) { return i % 32 == i / 32 ? 1 : 0; });
      const Tensor out(DType::float32, {m, 256});
      mx_matmul(a, b, out);
      Array<Sum> want = mx::matmul_reference({TensorView(a), b, {}});
      for (int64_t i = 0; i < want.size(); ++i) {
        want[i].magnitude = std::abs(want[i].value) < 0x1p-126 ? 0x1p-105 : 0;  // may count as zero
      }
      EXPECT_TRUE(close(out.values(), want, DType::float32));
    }
  }
}

// Long rows may go by way of float16, which must hold a weight exactly or give way.
TEST_P(CpuMatmul, SeesEveryE2m1CodeAroundTheRangeOfFloat16) {
  Tensor a(DType::float32, {1, 128});
  a.fill([](int64_t i) { return i == 0 ? 1 : 0; });
  Tensor data(DType::uint8, {1, 64}, std::vector(64, 0.0));
  Tensor scale(DType::uint8, {1, 4}, std::vector(4, 127.0));
  const Tensor out(DType::float32, {1, 1});
  for (int byte = 100; byte < 150; ++byte) {
    for (std::uint32_t code = 0; code < 16; ++code) {
      scale.set(0, byte);
      data.set(0, code);
      mx_matmul(a, {data, scale, MXFormat::e2m1}, out);
      ASSERT_EQ(out.values()[0], std::ldexp(formats::e2m1.decode(code), byte - 127)) << byte;
    }
  }
}

TEST_P(CpuMatmul, GivesTheSameBitsWhereverAScaleIsPastFloat16) {
  for_each_seed(12, [](Random& random) {
    const int64_t m = random.between(1, 7);
    const int64_t k = random.between(128, 300);
    const Tensor a = normal_tensor(DType::float32, {m, k}, random);
    Packed b = random_packed(MXFormat::e2m1, {50}, k, random);
    const int64_t columns = b.scale.view().shape[1];
    b.scale.set(random.between(0, 49) * columns, random.pick({0, 111, 141, 200}));
    expect_result(
        random, DType::float32, {m, 50}, mx::matmul_reference({TensorView(a), b.view, {}}),
        [&](Tensor& out, const Context& context) { mx_matmul(a, b.view, out, {}, context); });
  });
}

// Scales from 2^-127 to 2^127 on either side, NaN, and elements that are not finite.
TEST_P(Matmul, SeesEveryCodeAndScaleOfEitherOperand) {
  for (const MXFormat format : all_formats) {
    const int64_t bytes = mx::data_bytes(format, 32);
    Tensor data(DType::uint8, {512, bytes});
    Tensor scale(DType::uint8, {512, 1});
    data.fill(
        [&](int64_t i) { return static_cast<double>(i % bytes == 5 ? i / bytes * 7 % 256 : 0); });
    scale.fill([](int64_t i) { return static_cast<double>(i < 256 ? 127 : i - 256); });
    const Tensor one_data(DType::uint8, {1, 16}, std::vector(16, 0x22 * 1.0));
    const Tensor one_scale(DType::uint8, {1, 1}, {127});
    const MXTensor all{data, scale, format};
    const MXTensor ones{one_data, one_scale, MXFormat::e2m1};
    const Tensor threes(DType::float32, {1, 32}, std::vector(32, 0.75));
    for (const mx::MatmulInputs& inputs :
         {mx::MatmulInputs{all, ones, {}}, {ones, all, {}}, {TensorView(threes), all, {}}}) {
      const Tensor out(DType::float32, mx::matmul_result_shape(inputs));
      mx::matmul(inputs, out, {});
      Array<Sum> want = mx::matmul_reference(inputs);
      for (int64_t i = 0; i < want.size(); ++i) {
        want[i].magnitude = std::max(want[i].magnitude, 0x1p-104);  // tiny values may count as zero
        if (std::abs(want[i].value) >= 0x1p128) want[i].value *= INFINITY;
      }
      EXPECT_TRUE(close(out.values(), want, DType::float32)) << mx::name_of(format);
    }
  }
}

TEST_P(Matmul, MatchesReferenceOnAlignedWeights) {
  for_each_seed(24, [](Random& random) {
    random.layout = Layout::aligned;
    check_matmul(random, {random.size(40)}, random.size(150), 32 * random.between(1, 24),
                 {.format = MXFormat::e2m1});
  });
}

TEST_P(PortableMatmul, EveryTileMatchesReference) {
  Random random(0);
  for (const MXFormat format : all_formats) {
    for (int tile = 0; tile < std::ssize(mx::portable_tiles); ++tile) {
      const mx::PortableTile& shape = mx::portable_tiles[static_cast<std::size_t>(tile)];
      random.layout = tile % 2 == 0 ? Layout::aligned : Layout::any;
      check_matmul(random, {shape.tokens + 1}, shape.rows() + random.between(1, 2), 288,
                   {format, {{tile, 1}}});
      check_matmul(random, {3}, 19, random.between(1100, 1300), {format, {{tile, 3}}});
    }
  }
}

TEST_P(PortableMatmul, ManyRowsTakeSeveralRounds) {
  Random random(0);
  random.layout = Layout::aligned;
  ASSERT_LT(mx::make_cuda_matmul_plan({.shape = {65600, 1, 1}}, cuda::Gpu::h100()).round_rows,
            65600);
  const Tensor a = normal_tensor(DType::bfloat16, {65600, 1}, random);
  const Packed b = random_packed(MXFormat::e2m1, {1}, 1, random);
  const Tensor out(DType::float32, {65600, 1});
  mx_matmul(a, b.view, out);
  EXPECT_TRUE(
      close(out.values(), mx::matmul_reference({TensorView(a), b.view, {}}), DType::float32));
}

/// Gaussian values, quantised.
Packed gaussian(MXFormat format, int64_t rows, int64_t k, Random& random) {
  Packed packed(format, {rows}, k, random, Tensor::Use::output, random.between(0, 1));
  mx_quantize(normal_tensor(DType::float32, {rows, k}, random), packed.view);
  synchronize();
  return packed;
}

void check_fast(Random& random, int64_t m, int64_t n, int64_t k,
                std::optional<mx::ForcedTile> tile) {
  SCOPED_TRACE(text(m, " x ", n, " x ", k));
  const Packed a = gaussian(MXFormat::e4m3, m, k, random);
  Packed b = gaussian(MXFormat::e2m1, n, k, random);
  b.scale.set(0, mx::nan_scale);
  const Tensor bias = normal_tensor(DType::float32, {n}, random);
  const mx::MatmulInputs inputs{MXTensor(a.view), b.view, {bias, Precision::fast}};
  const Tensor out(DType::float32, {m, n});
  if (tile) {
    multiply_on_tile(inputs, out, *tile);
  } else {
    mx::matmul(inputs, out, {});
  }
  const std::vector<double> got = out.values();
  const Array<Sum> want = mx::matmul_reference(inputs);
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < want.size(); ++i) {
    const double value = got[static_cast<std::size_t>(i)];
    ASSERT_EQ(std::isnan(value), i % n == 0) << i;
    if (i % n == 0) continue;
    // Relative to a typical result. A GPU rounds only the sums, and a CPU the activations.
    ASSERT_NEAR(value, want[i].value, (on_gpu() ? 1e-2 : 4e-2) * std::sqrt(k)) << i;
    errors += std::pow(value - want[i].value, 2);
    squares += std::pow(want[i].value, 2);
  }
  EXPECT_LE(std::sqrt(errors), 1e-2 * std::sqrt(squares));
}

TEST_P(Matmul, FastStaysWithinItsBound) {
  Random random(0);
  random.layout = Layout::aligned;
  check_fast(random, 70, 9, 2208, std::nullopt);
  check_fast(random, 5, 40, 300, std::nullopt);
}

// Whole numbers with a 127 in every block, and weights whose scales are near, lose nothing.
TEST_P(ByteMatmul, IsExactOnOperandsThatFitBytes) {
  for_each_seed(40, [](Random& random) {
    const int64_t m = random.one_in(2) ? random.size(many_rows - 1) : random.between(many_rows, 40);
    const int64_t n = random.size(30);
    const int64_t k = m == 5 || m == 7 ? random.between(4097, 4300) : random.size(700);
    Packed b = random_packed(MXFormat::e2m1, {n}, k, random);
    const int64_t columns = b.scale.view().shape[1];
    b.scale.fill([&](int64_t i) {
      const bool is_nan = i % columns >= mx::block_count(k) || random.one_in(200);
      return is_nan ? mx::nan_scale
                    : 120 + (i / columns) + (i % columns / 4 % 5) + random.between(0, 2);
    });
    Tensor a(random.float_dtype(), {m, k}, random, Tensor::Use::output);
    a.fill([&](int64_t i) {
      const int64_t whole = i % k % 32 == 0 ? random.pick({-127, 127}) : random.between(-127, 127);
      return std::ldexp(whole, static_cast<int>(((i / k) + (i % k / 128)) % 5));
    });
    if (m * k > 0 && random.one_in(4)) a.set(random.between(0, (m * k) - 1), NAN);
    const mx::MatmulInputs inputs{TensorView(a), b.view, {.precision = Precision::fast}};
    expect_result(random, DType::float32, {m, n}, mx::matmul_reference(inputs),
                  [&](Tensor& out, const Context& context) { mx::matmul(inputs, out, context); });
  });
}

TEST_P(ByteMatmul, IgnoresTheScaleOfABlockOfZeros) {
  Random random(0);
  Packed b = random_packed(MXFormat::e2m1, {4}, 128, random);
  const int64_t columns = b.scale.view().shape[1];
  for (int64_t row = 0; row < 4; ++row) {
    b.scale.set(row * (columns + 1), 140);
    for (int64_t i = 0; i < 16; ++i) b.data.set((row * 80) + i, random.pick({0x00, 0x08, 0x88}));
    for (int64_t block = 1; block < 4; ++block)
      b.scale.set((row * columns) + ((row + block) % 4), 120);
  }
  Tensor a(DType::float32, {many_rows, 128});
  a.fill([&](int64_t i) {
    return static_cast<double>(i % 32 == 0 ? 127 : random.between(-127, 127));
  });
  const mx::MatmulInputs inputs{TensorView(a), b.view, {.precision = Precision::fast}};
  expect_result(random, DType::float32, {many_rows, 4}, mx::matmul_reference(inputs),
                [&](Tensor& out, const Context& context) { mx::matmul(inputs, out, context); });
}

TEST_P(ByteMatmul, NeverHidesAnInfinityAndKeepsZeros) {
  Random random(0);
  const Packed b = random_packed(MXFormat::e2m1, {1}, 200, random);
  for (const int64_t m : {int64_t{2}, many_rows}) {
    Tensor a(DType::float32, {m, 200});
    a.fill([](int64_t i) { return i == 170 ? INFINITY : 0; });
    const Tensor out(DType::float32, {m, 1});
    mx_matmul(a, b.view, out, {.precision = Precision::fast});
    EXPECT_FALSE(std::isfinite(out.values()[0]));
    EXPECT_EQ(out.values()[1], 0);
  }
}

// Several tiles each way, more stages than the ring holds, and clusters of any size.
TEST_P(HopperMatmul, EveryTileMatchesReference) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  for (int tile = 0; tile < std::ssize(mx::hopper_tiles); ++tile) {
    SCOPED_TRACE(text("tile ", tile));
    const mx::HopperTile& shape = mx::hopper_tiles[static_cast<std::size_t>(tile)];
    const auto check = [&](int64_t m, int64_t n, int64_t stages, int split) {
      const int64_t k = (stages * shape.chunks * mx::chunk_size) - (32 * random.between(0, 3));
      if (shape.folded) return check_fast(random, m, n, k, {{tile, split}});
      check_matmul(random, {m}, n, k, {MXFormat::e2m1, {{tile, split}}});
    };
    check(shape.tokens + 1, shape.rows() + random.between(1, 2), 1, 1);
    check(shape.tokens - 3, 7, shape.stages() + 2, 1);
    check(shape.tokens - 1, 10, 9 - (tile % 7), 8 - (tile % 7));
  }
}

TEST_P(HopperMatmul, BlocksPersistOverSeveralTiles) {
  Random random(0);
  random.layout = Layout::aligned;
  const int64_t tiles = cuda::installation().gpus[0].multiprocessors + 3;
  check_matmul(random, {(16 * tiles) - 5}, 30, 288, {MXFormat::e2m1, {{2, 1}}});
}

}  // namespace
}  // namespace tilewright::test
