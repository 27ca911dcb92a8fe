// mx_matmul on every back end.
#include "ops/mx/matmul/matmul.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Matmul, cuda::Tier::hopper);

/// The fewest for which a CPU's vector engines decode a panel at a time, whatever the weights.
constexpr int64_t many_rows = 21;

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

TEST_P(Matmul, AnEmptySumIgnoresItsTensorScale) {
  Random random(0);
  Packed b = random_packed(MXFormat::nvfp4, {3}, 0, random);
  const Tensor nan(DType::float32, {}, {NAN});
  b.view.tensor_scale = nan.view();
  const Tensor a(DType::float32, {5, 0});
  const Tensor bias(DType::float32, {3}, {1, 2, 3});
  const Tensor out(DType::float32, {5, 3});
  mx_matmul(a, b.view, out, {.bias = bias});
  for (int i = 0; const double value : out.values()) EXPECT_EQ(value, 1 + (i++ % 3));
}

TEST_P(Matmul, FastStaysWithinItsBound) {
  Random random(0);
  random.layout = Layout::aligned;
  check_fast(random, 70, 9, 2208);
  check_fast(random, 5, 40, 300);
}

}  // namespace
}  // namespace tilewright::test
