// precision="fast" on the Hopper tier: when it takes the FP8 route, and what it keeps either way.
#include "ops/mx/convert/convert.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_GPU_SUITE(FastMatmulOnHopper, cuda::Tier::hopper);

using mx::on_cuda::hopper_tile;
using mx::on_cuda::hopper_tiles;

constexpr int64_t tokens = 65;

std::vector<int> folded_tiles() {
  std::vector<int> tiles;
  for (int tile = 0; tile < std::ssize(hopper_tiles); ++tile) {
    if (hopper_tile(tile).folded) tiles.push_back(tile);
  }
  return tiles;
}

/// A dense MX matrix that starts as zeros, with every scale 1.
struct Matrix {
  Matrix(MXFormat format, int64_t rows, int64_t k)
      : bytes(mx::data_bytes(format, k)),
        blocks(mx::block_count(format, k)),
        data(DType::uint8, {rows, bytes}),
        scale(DType::uint8, {rows, blocks}),
        view{data, scale, format} {
    data.fill([](int64_t) { return 0; });
    scale.fill([](int64_t) { return mx::scale_bias; });
  }

  void set_byte(int64_t row, int64_t block, int64_t byte, int64_t value) {
    data.set((row * bytes) + (block * bytes / blocks) + byte, static_cast<double>(value));
  }

  void set_exponent(int64_t row, int64_t block, int64_t exponent) {
    scale.set((row * blocks) + block, static_cast<double>(mx::scale_bias + exponent));
  }

  int64_t bytes;
  int64_t blocks;
  Tensor data;
  Tensor scale;
  MutableMXTensor view;
};

/// The tile is forced, because the plan would not fold products as small as these.
std::vector<double> fast_product(const Matrix& a, const Matrix& b, int tile = folded_tiles()[0],
                                 int split_k = 1) {
  const Tensor out(DType::float32, {a.view.data.shape[0], b.view.data.shape[0]});
  test_switches::forced_tile = {tile, split_k};
  mx_matmul(MXTensor(a.view), b.view, out, {.precision = Precision::fast});
  test_switches::forced_tile.reset();
  return out.values();
}

Array<Sum> exact_product(const Matrix& a, const Matrix& b) {
  return mx::matmul_reference({MXTensor(a.view), b.view, {}});
}

/// Operands whose first result tells the routes apart, and whose other rows are a test's own. The
/// first row of weights picks out an activation that folding rounds to zero.
struct Probe {
  static constexpr int64_t last_block = 69;  // past a warp's first turn over a row, and a stretch

  Probe() {
    a.set_exponent(0, 1, -1);
    a.set_byte(0, 1, 0, 0x01);
    a.set_byte(0, 1, 1, 0x7e);
    b.set_byte(0, 1, 0, 0x02);
  }

  /// Every other result must be exact on either route.
  bool is_folded() const {
    const std::vector<double> got = fast_product(a, b);
    Array<Sum> want = exact_product(a, b);
    for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude = 0;
    if (got[0] == 0) want[0].value = 0;
    EXPECT_TRUE(close(got, want, DType::float64));
    return got[0] == 0;
  }

  Matrix a{MXFormat::e4m3, tokens, 32 * (last_block + 1)};
  Matrix b{MXFormat::e2m1, 2, 32 * (last_block + 1)};
};

TEST_P(FastMatmulOnHopper, FoldsWeightsOnlyAsFarAsEveryCodeIsExact) {
  Probe probe;
  for (int64_t i = 0; i < 16; ++i) probe.a.set_byte(1 + i, Probe::last_block, 16 + i, 0x38);
  for (int64_t i = 0; i < 8; ++i) probe.b.set_byte(1, Probe::last_block, 8 + i, (i * 0x22) + 0x10);
  for (const int drop : {0, 14, 15, 100}) {
    probe.b.set_exponent(1, Probe::last_block, -drop);
    EXPECT_EQ(probe.is_folded(), drop <= 14) << drop;
  }
}

TEST_P(FastMatmulOnHopper, FoldsActivationsOnlyWhileTheirBlockStaysLarge) {
  Probe probe;
  probe.a.set_byte(tokens - 1, Probe::last_block, 0, 0x38);   // 1
  probe.a.set_byte(tokens - 1, Probe::last_block, 31, 0xf8);  // -256, which another lane holds
  probe.b.set_byte(1, Probe::last_block, 15, 0x20);
  for (const int drop : {10, 11, 100}) {
    probe.a.set_exponent(tokens - 1, Probe::last_block, -drop);
    EXPECT_EQ(probe.is_folded(), drop <= 10) << drop;
  }
}

TEST_P(FastMatmulOnHopper, FoldsBlocksOfZerosAndRowsOfNan) {
  Probe probe;
  for (Matrix* matrix : {&probe.a, &probe.b}) {
    matrix->set_exponent(1, 3, -mx::scale_bias);
    matrix->set_byte(1, 3, 2, 0x80);
  }
  EXPECT_TRUE(probe.is_folded());
  for (int64_t block = 0; block <= Probe::last_block; ++block) {
    for (Matrix* matrix : {&probe.a, &probe.b}) matrix->set_exponent(1, block, -mx::scale_bias);
  }
  EXPECT_TRUE(probe.is_folded());
  for (Matrix* matrix : {&probe.a, &probe.b}) {
    matrix->set_exponent(1, 4, mx::nan_scale - mx::scale_bias);
    matrix->set_byte(1, 3, 2, 0x01);
  }
  EXPECT_TRUE(probe.is_folded());
}

// The product of two rows' scales could overflow or vanish where the result does not.
TEST_P(FastMatmulOnHopper, DoesNotFoldExtremeScales) {
  for (const auto& [of_a, of_b] : {std::pair{63, 63}, {120, 10}, {10, 120}, {-64, 0}, {0, -64}}) {
    Probe probe;
    for (int64_t block = 0; block <= Probe::last_block; ++block) {
      probe.a.set_exponent(1, block, of_a);
      probe.b.set_exponent(1, block, of_b);
    }
    probe.a.set_byte(1, 0, 0, 0x08);
    probe.b.set_byte(1, 0, 0, 0x01);
    EXPECT_EQ(probe.is_folded(), of_a == of_b) << of_a << ", " << of_b;
  }

  Probe zeros;
  zeros.a.set_exponent(1, 0, 120);
  zeros.b.set_exponent(1, 0, 120);
  EXPECT_FALSE(zeros.is_folded());
}

// The weights are the identity, so the result is the activations as the kernel has them.
TEST_P(FastMatmulOnHopper, MovesAnActivationByLittleOfItsBlocksLargest) {
  constexpr int64_t k = 64;
  Random random(0);
  Matrix identity(MXFormat::e2m1, k, k);
  for (int64_t i = 0; i < k; ++i)
    identity.set_byte(i, i / 32, i % 32 / 2, i % 2 == 0 ? 0x02 : 0x20);
  for (const int drop : {3, 9, 10, 11, 13, 20}) {
    Matrix a(MXFormat::e4m3, tokens, k);
    a.data.fill([&](int64_t i) {
      return static_cast<double>(i % 32 == 7 ? 0x78
                                             : random.between(0, 0x77) + random.pick({0, 128}));
    });
    for (int64_t row = 0; row < tokens; ++row) a.set_exponent(row, row % 2, -drop);
    const std::vector<double> got = fast_product(a, identity);
    const Array<double> want = mx::dequantize_reference(a.view);
    for (int64_t i = 0; i < want.size(); ++i) {
      const double largest = want[round_down(i, 32) + 7];
      ASSERT_NEAR(got[static_cast<std::size_t>(i)], want[i], largest / 256) << drop << ", " << i;
    }
  }
}

// FP8 tensor cores truncate their sums, so their errors add up where the products do not cancel.
TEST_P(FastMatmulOnHopper, KeepsLongSumsThatDoNotCancel) {
  constexpr int64_t rows = 8;
  constexpr int64_t k = 4096;
  Random random(0);
  for (const int tile : folded_tiles()) {
    for (const bool is_gram : {true, false}) {
      SCOPED_TRACE(text("tile ", tile, is_gram ? ", a Gram matrix" : ", non-negative data"));
      Matrix a(MXFormat::e4m3, rows, k);
      Matrix b(MXFormat::e2m1, rows, k);
      Tensor x(DType::float32, {rows, k});
      const auto draw = [&](int64_t) {
        return is_gram ? random.normal() : std::abs(random.normal());
      };
      x.fill(draw);
      mx_quantize(x, a.view);
      synchronize();
      if (!is_gram) x.fill(draw);
      mx_quantize(x, b.view);

      const std::vector<double> got = fast_product(a, b, tile);
      const Array<Sum> want = exact_product(a, b);
      double worst = 0;
      for (int64_t i = 0; i < want.size(); i += is_gram ? rows + 1 : 1) {
        const double error = std::abs((got[static_cast<std::size_t>(i)] / want[i].value) - 1);
        ASSERT_LE(error, 1e-2) << i;
        worst = std::max(worst, error);
      }
      EXPECT_GT(worst, 1e-5) << "the product took the exact route";
    }
  }
}

// Some columns of the weights are far larger than the rest and meet no activation, so the small
// blocks make the whole result. Every folded tile then hands over to its exact twin.
TEST_P(FastMatmulOnHopper, EveryTileKeepsWeightsWhoseScalesLieFarApart) {
  Random random(0);
  for (const int tile : folded_tiles()) {
    const mx::on_cuda::HopperTile& shape = hopper_tile(tile);
    const auto check = [&](int64_t m, int64_t n, int64_t k, int split_k) {
      SCOPED_TRACE(text("tile ", tile, ", ", m, " x ", n, " x ", k, " in ", split_k));
      Matrix a(MXFormat::e4m3, m, k);
      Matrix b(MXFormat::e2m1, n, k);
      a.data.fill([&](int64_t i) {
        return i % k % 128 < 32 ? 0 : formats::e4m3.encode(std::round(random.normal() * 3));
      });
      b.data.fill([&](int64_t) { return static_cast<double>(random.between(0, 255)); });
      b.scale.fill(
          [&](int64_t i) { return i % b.blocks % 4 == 0 ? 150 : random.between(126, 128); });
      const std::vector<double> got = fast_product(a, b, tile, split_k);
      EXPECT_TRUE(close(got, exact_product(a, b), DType::float64));  // float32 holds every sum
    };
    check(shape.tokens + 1, shape.rows() + 1, 96, 1);
    check(tokens, 5, 864, 1);
    check(shape.tokens + 1, 5, 608, 3);  // A twin with more tokens leaves a cluster spare.
  }
}

}  // namespace
}  // namespace tilewright::test
