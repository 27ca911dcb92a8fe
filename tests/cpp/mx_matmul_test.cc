// mx_matmul on every back end, and what only a CPU does for it.
#include "ops/mx/matmul/matmul_plan.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Matmul, cuda::Tier::hopper);
TILEWRIGHT_CPU_SUITE(ByteMatmul);
TILEWRIGHT_CPU_SUITE(CpuMatmul);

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

// Every scale byte on either side, NaN among them, and elements that are not finite.
TEST_P(Matmul, SeesEveryCodeAndScaleOfEitherOperand) {
  for (const MXFormat format : all_formats) {
    const int64_t bytes = mx::data_bytes(format, 32);
    Tensor data(DType::uint8, {512, bytes});
    const int64_t blocks = mx::block_count(format, 32);
    Tensor scale(DType::uint8, {512, blocks});
    data.fill(
        [&](int64_t i) { return static_cast<double>(i % bytes == 5 ? i / bytes * 7 % 256 : 0); });
    scale.fill([&](int64_t i) {
      return static_cast<double>(i / blocks < 256 ? unit_scale_of(format) : (i / blocks) - 256);
    });
    const Tensor one_data(DType::uint8, {1, 16}, std::vector(16, 0x22 * 1.0));
    const Tensor one_scale(DType::uint8, {1, 1}, {127});
    const Tensor tensor_scale(DType::float32, {}, {0.375});
    MXTensor all{data, scale, format};
    if (mx::describe(format).has_tensor_scale) all.tensor_scale = tensor_scale.view();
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
                 MXFormat::e2m1);
    check_matmul(random, {random.size(20)}, random.size(50), 16 * random.between(1, 48));
  });
}

TEST_P(Matmul, FastStaysWithinItsBound) {
  Random random(0);
  random.layout = Layout::aligned;
  check_fast(random, 70, 9, 2208);
  check_fast(random, 5, 40, 300);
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
      const bool is_nan = i % columns >= mx::block_count(MXFormat::e2m1, k) || random.one_in(200);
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

}  // namespace
}  // namespace tilewright::test
