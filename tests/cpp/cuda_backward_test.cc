// What only a GPU does for the backward product: its tiles, terms, parts and rounds, and every way
// of loading its operands.
#include "ops/mx/matmul/cuda/backward_plan.h"
#include "ops/mx/matmul/grouped_matmul.h"
#include "ops/mx/matmul/matmul_backward.h"
#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

using mx::on_cuda::BackwardTile;

class BackwardOnGpu : public KernelTest {
 protected:
  void TearDown() override {
    test_switches::forced_tile.reset();
    KernelTest::TearDown();
  }
};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(BackwardOnGpu);
INSTANTIATE_TEST_SUITE_P(, BackwardOnGpu,
                         ::testing::ValuesIn(targets(false, {cuda::Tier::portable})), name_of);

void force(int parts, int64_t round_rows = mx::on_cuda::max_round_rows) {
  test_switches::forced_tile = {0, parts, round_rows};
}

/// Tensor cores truncate, and so may lose a last place of the sum at each step of 16.
::testing::AssertionResult matches(const Tensor& out, Array<Sum> want, int64_t n) {
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude *= 2 + (static_cast<double>(n) / 64);
  return close(out.values(), want, out.view().dtype);
}

void check(Random& random, int64_t m, const Packed& b, int64_t n, int64_t k) {
  SCOPED_TRACE(text(m, " x ", n, " x ", k, ", ", mx::name_of(b.view.format)));
  const Tensor grad = normal_tensor(random.float_dtype(), {m, n}, random);
  Tensor out(random.pick({DType::float32, DType::float16, DType::bfloat16}), {m, k}, random,
             Tensor::Use::output);
  mx_matmul_backward(grad, b.view, {.a = out.view()});
  EXPECT_TRUE(matches(out, mx::backward_reference(grad, b.view).a, n));
  EXPECT_TRUE(out.gaps_are_intact());
}

/// Gives a row's first block the least scale that needs a second factor, and tiny elements.
void give_a_large_scale(Packed& b, int64_t row, Random& random) {
  const mx::Format format = mx::describe(b.view.format);
  b.scale.set(row * b.scale.view().shape[1], mx::scale_bias + format.element.bias() + 1);
  for (int64_t i = 0; i < mx::data_bytes(b.view.format, format.block); ++i) {
    b.data.set((row * b.data.view().shape[1]) + i, static_cast<double>(random.between(1, 3)));
  }
}

// The tokens reach into each half of each tile. N takes more stages than the ring holds, and K ends
// within a warp of a second tile. A large scale takes the second factor in one stage alone, and a
// single tensor scale keeps the gradient in one term.
TEST_P(BackwardOnGpu, EveryKernelMatchesReference) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  force(1);
  const int64_t n = (BackwardTile::stages * BackwardTile::depth) + 8;
  for (const MXFormat format : mx::all_formats) {
    for (const int64_t m : {3, 17, 33, 130}) {
      const int64_t k = m == 17 || m == 33 ? BackwardTile::columns + 48 : 80;
      Packed b = random_packed(format, {n}, k, random);
      if (b.view.tensor_scale) {
        b.view.tensor_scale =
            MutableTensorView(b.view.tensor_scale->data, DType::float32, {}, {}, device);
      } else {
        give_a_large_scale(b, n / 2, random);
      }
      check(random, m, b, n, k);
    }
  }
}

TEST_P(BackwardOnGpu, TermsPartsAndRoundsMatchReference) {
  for_each_dtype_and_alignment([](Random& random) {
    for (const MXFormat format : mx::all_formats) {
      const int64_t n = random.between(129, 200);
      const int64_t k = allowed_length_from(format, random.between(17, 43));
      force(static_cast<int>(random.between(1, 4)), 1);
      check(random, format == MXFormat::e2m1 ? 131 : 3, random_packed(format, {n}, k, random), n,
            k);
    }
  });
}

// Rows 0 and 1, and the last two, are in no group, and the second group is empty.
TEST_P(BackwardOnGpu, GroupsKeepTheirRowsThroughPartsAndRounds) {
  for_each_dtype_and_alignment([](Random& random) {
    const int64_t m = random.dtype == DType::bfloat16 ? 150 : 45;
    const Tensor offsets(DType::int64, {4}, {2, 5, 5, static_cast<double>(m - 2)});
    const Packed b =
        random_packed(random.pick({MXFormat::e2m1, MXFormat::nvfp4}), {3, 72}, 32, random);
    const Tensor grad = normal_tensor(random.float_dtype(), {m, 72}, random);
    const Tensor out(DType::float32, {m, 32});
    force(2, 64);
    mx_grouped_matmul_backward(grad, b.view, offsets, {.a = out.view()});
    EXPECT_TRUE(matches(out, mx::grouped_backward_reference(grad, b.view, offsets).a, 72));
  });
}

/// A copy of `matrix`, whose rows start `shift` elements into rows that are `width` long.
struct Shifted {
  Shifted(const Tensor& matrix, int64_t columns, int64_t shift, int64_t width)
      : memory(matrix.view().dtype, {matrix.view().shape[0], width}), view(memory.view()) {
    const std::vector<double> values = matrix.values();
    const int64_t given = matrix.view().shape[1];
    for (int64_t i = 0; i < view.shape[0] * columns; ++i) {
      memory.set((i / columns * width) + shift + (i % columns),
                 values[static_cast<std::size_t>((i / columns * given) + (i % columns))]);
    }
    view.data = advanced(view.data, shift * size_of(view.dtype));
    view = narrowed(view, columns);
  }

  Tensor memory;  ///< What lies between the rows is NaN, as a value and as a scale.
  MutableTensorView view;
};

// Weights come as vectors, words or bytes, and scales start anywhere in a word.
TEST_P(BackwardOnGpu, AlignmentChangesNoBit) {
  Random random(0);
  random.layout = Layout::aligned;
  const int64_t n = 72;
  const int64_t k = BackwardTile::columns + 48;
  const Tensor grad = normal_tensor(DType::bfloat16, {2, n}, random);
  for (const MXFormat format : mx::all_formats) {
    const Packed b = random_packed(format, {n}, k, random);
    const Tensor want(DType::float32, {2, k});
    mx_matmul_backward(grad, b.view, {.a = want.view()});
    EXPECT_TRUE(matches(want, mx::backward_reference(grad, b.view).a, n));

    const int64_t bytes = mx::data_bytes(format, k);
    const int64_t blocks = mx::block_count(format, k);
    for (const auto& [shift, gap] : {std::pair{0, 0}, {8, 16}, {4, 20}, {1, 3}, {2, 7}}) {
      SCOPED_TRACE(text(mx::name_of(format), ", shifted by ", shift, " with gaps of ", gap));
      const Shifted data(b.data, bytes, shift, round_up(bytes, 16) + gap);
      const Shifted scale(b.scale, blocks, shift, blocks + gap);
      const Shifted rows(grad, n, shift, n + gap);
      MXTensor moved = b.view;
      moved.data = data.view;
      moved.scale = scale.view;
      random.layout = shift % 4 == 0 ? Layout::aligned : Layout::shifted;
      const Tensor out(DType::float32, {2, k}, random, Tensor::Use::output);
      mx_matmul_backward(rows.view, moved, {.a = out.view()});
      EXPECT_TRUE(identical(out.values(), want.values()));
    }
    random.layout = Layout::aligned;
  }
}

// The weights are the identity, with an infinite last column. The gradient's last element has no
// later terms, and its others have all of them.
TEST_P(BackwardOnGpu, KeepsEveryTermBesideAnInfiniteWeight) {
  Random random(0);
  const int64_t n = 70;
  Tensor data(DType::uint8, {n, n});
  Tensor scale(DType::uint8, {n, 3});
  data.fill([&](int64_t i) { return i == (n * n) - 1 ? 0x7c : (i / n == i % n ? 0x3c : 0); });
  scale.fill([](int64_t) { return mx::scale_bias; });
  for (const DType dtype : {DType::float32, DType::float16}) {
    Tensor grad(dtype, {1, n});
    grad.fill([&](int64_t i) { return i == n - 1 ? -2 : random.normal(); });
    std::vector<double> want = grad.values();
    want.back() = -std::numeric_limits<double>::infinity();
    for (const int parts : {1, 2}) {
      force(parts);
      const Tensor out(DType::float32, {1, n});
      mx_matmul_backward(grad, {data, scale, MXFormat::e5m2}, {.a = out.view()});
      EXPECT_TRUE(identical(out.values(), want));
    }
  }
}

// The weights are a single row, so that no NaN or Inf covers another value.
TEST_P(BackwardOnGpu, SeesEveryCodeAndPowerOfTwo) {
  const Tensor one(DType::bfloat16, {1, 1}, {1});
  for (const MXFormat format : {MXFormat::e4m3, MXFormat::e5m2, MXFormat::e2m1}) {
    const int64_t k = 1 << 16;
    Tensor data(DType::uint8, {1, mx::data_bytes(format, k)});
    Tensor scale(DType::uint8, {1, mx::block_count(format, k)});
    data.fill([](int64_t i) { return static_cast<double>(i % 256); });
    scale.fill([](int64_t i) { return static_cast<double>(i >> 3); });
    const MXTensor b{data, scale, format};
    const Tensor out(DType::float32, {1, k});
    mx_matmul_backward(one, b, {.a = out.view()});
    Array<Sum> want = mx::backward_reference(one, b).a;
    for (int64_t i = 0; i < want.size(); ++i) {
      want[i].magnitude = std::abs(want[i].value) < 0x1p-126 ? 0x1p-105 : 0;  // may count as zero
    }
    EXPECT_TRUE(close(out.values(), want, DType::float32)) << mx::name_of(format);
  }
}

}  // namespace
}  // namespace tilewright::test
