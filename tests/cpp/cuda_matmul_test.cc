// What only a GPU does for the MX products: each tier's tiles, split-K and rounds, every way of
// loading weights, and where tensor scales are applied.
#include "cuda/devices.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/grouped_matmul.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_GPU_SUITE(PortableMatmul, cuda::Tier::portable);
TILEWRIGHT_GPU_SUITE(HopperMatmul, cuda::Tier::hopper);
TILEWRIGHT_GPU_SUITE(TensorScalesOnGpu, cuda::Tier::portable, cuda::Tier::hopper);

/// Tensor cores truncate, and so may lose a last place of the sum at each step of 16.
::testing::AssertionResult matches(const Tensor& out, Array<Sum> want, int64_t depth) {
  for (int64_t i = 0; i < want.size(); ++i)
    want[i].magnitude *= 2 + (static_cast<double>(depth) / 64);
  return close(out.values(), want, DType::float32);
}

/// Random values, with a tensor scale of this shape if the format has one.
Packed with_tensor_scale(MXFormat format, const Dims& rows, int64_t k, const Dims& shape,
                         Random& random) {
  Packed packed = random_packed(format, rows, k, random);
  if (!packed.tensor_scale) return packed;
  Tensor& scale = packed.tensor_scale.emplace(DType::float32, shape, random, Tensor::Use::output);
  scale.fill([&](int64_t) { return random.normal() * 1e-3; });
  packed.view.tensor_scale = scale.view();
  return packed;
}

TEST_P(PortableMatmul, EveryTileMatchesReference) {
  Random random(0);
  for (const MXFormat format : mx::all_formats) {
    for (int tile = 0; tile < std::ssize(mx::on_cuda::portable_tiles); ++tile) {
      const mx::on_cuda::PortableTile& shape =
          mx::on_cuda::portable_tiles[static_cast<std::size_t>(tile)];
      random.layout = tile % 2 == 0 ? Layout::aligned : Layout::any;
      test_switches::forced_tile = {tile, 1};
      check_matmul(random, {shape.tokens + 1}, shape.rows() + random.between(1, 2), 288, format);
      test_switches::forced_tile = {tile, 3};
      check_matmul(random, {3}, 19, random.between(1100, 1300), format);
    }
  }
  test_switches::forced_tile.reset();
}

// A lane loads 32 elements and their scales at once, or else a block at a time, or else bytes.
TEST_P(PortableMatmul, LoadsWeightsAtEveryAlignment) {
  Random random(0);
  random.layout = Layout::aligned;
  for (const MXFormat format : mx::all_formats) {
    Packed whole = random_packed(format, {19}, 640, random);
    whole.scale.fill([&](int64_t) {
      return static_cast<double>(unit_scale_of(format) + random.between(-3, 3));
    });
    for (const int64_t k : {512, 528}) {
      const Tensor a = normal_tensor(DType::bfloat16, {2, k}, random);
      for (const auto& [data_at, scale_at] : {std::pair{0, 0}, {0, 1}, {8, 0}, {4, 2}, {1, 0}}) {
        SCOPED_TRACE(
            text(mx::name_of(format), ", ", k, ", from bytes ", data_at, " and ", scale_at));
        MXTensor b = whole.view;
        b.k = k;
        b.data = narrowed(b.data, mx::data_bytes(format, k));
        b.scale = narrowed(b.scale, mx::block_count(format, k));
        b.scale.strides[0] = mx::block_count(format, 640);  // even, with or without a spare scale
        b.data.data = advanced(b.data.data, data_at);
        b.scale.data = advanced(b.scale.data, scale_at);
        const Tensor out(DType::float32, {2, 19});
        mx_matmul(a, b, out);
        EXPECT_TRUE(matches(out, mx::matmul_reference({TensorView(a), b, {}}), k));
      }
    }
  }
}

// Row s has scale byte s in one block and byte 255 - s in the other, and every code in both. The
// one-hot operands pick each weight out, and its zeros must not hide a NaN scale.
TEST_P(PortableMatmul, SeesEveryNvfp4CodeAtEveryScale) {
  Tensor data(DType::uint8, {256, 16});
  Tensor scale(DType::uint8, {256, 2});
  data.fill([](int64_t i) { return static_cast<double>((i % 8 * 0x22) + 0x10); });
  scale.fill([](int64_t i) { return static_cast<double>(i % 2 == 0 ? i / 2 : 255 - (i / 2)); });
  const Tensor tensor_scale(DType::float32, {}, {0.375});
  const MXTensor b{data, scale, MXFormat::nvfp4, std::nullopt, tensor_scale.view()};
  const auto one_hot = [](int64_t size) {
    Tensor rows(DType::bfloat16, {size, size});
    rows.fill([&](int64_t i) { return i % size == i / size ? 1 : 0; });
    return rows;
  };
  const auto expect_exact = [](const Tensor& out, Array<Sum> want) {
    for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude = 0;
    EXPECT_TRUE(close(out.values(), want, DType::float64));
  };

  const Tensor a = one_hot(32);
  const Tensor out(DType::float32, {32, 256});
  mx_matmul(a, b, out);
  expect_exact(out, mx::matmul_reference({TensorView(a), b, {}}));

  // A NaN scale reaches a whole column of the backward product, so only one block keeps those.
  const Tensor grad = one_hot(256);
  for (const int64_t row : {0x00, 0x80}) scale.set((2 * row) + 1, 0);
  const Tensor out_a(DType::float32, {256, 32});
  mx_matmul_backward(grad, b, {.a = out_a.view()});
  expect_exact(out_a, mx::backward_reference(grad, b).a);
}

// Weights that suit the Hopper tier must not take these activations there.
TEST_P(TensorScalesOnGpu, OfActivationsFollowAnyLeadingAxes) {
  Random random(0);
  for (const Dims& shape : {Dims{}, Dims{3, 1}, Dims{5}, Dims{3, 5}}) {
    for (const MXFormat format : {MXFormat::e2m1, MXFormat::nvfp4}) {
      SCOPED_TRACE(text(mx::name_of(format), ", tensor scale ", shape));
      random.layout = Layout::any;
      const Packed a = with_tensor_scale(MXFormat::nvfp4, {3, 5}, 1056, shape, random);
      random.layout = Layout::aligned;
      const Packed b = with_tensor_scale(format, {7}, 1056, {7}, random);
      const Tensor bias = normal_tensor(DType::float32, {7}, random);
      const mx::MatmulInputs inputs{MXTensor(a.view), b.view, {bias}};
      const Tensor out(DType::float32, {3, 5, 7});
      mx::matmul(inputs, out, {});
      EXPECT_TRUE(matches(out, mx::matmul_reference(inputs), 1056));
    }
  }
}

TEST_P(TensorScalesOnGpu, FollowTheirGroupsAndRowsThroughRounds) {
  Random random(0);
  const Tensor offsets(DType::int32, {4}, {1, 3, 3, 10});
  for (const Dims& shape : {Dims{}, Dims{3, 1}, Dims{5}, Dims{3, 5}}) {
    SCOPED_TRACE(text("tensor scale ", shape));
    const Packed a = with_tensor_scale(MXFormat::nvfp4, {11}, 304, {11}, random);
    const Packed b = with_tensor_scale(MXFormat::nvfp4, {3, 5}, 304, shape, random);
    const Tensor bias = normal_tensor(DType::float32, {3, 5}, random);
    const mx::GroupedInputs inputs{{MXTensor(a.view), b.view, {bias}}, offsets};
    const Tensor out(DType::float32, {11, 5});
    test_switches::forced_tile = {0, 2, 4};
    mx::grouped_matmul(inputs, out, {});
    test_switches::forced_tile.reset();
    EXPECT_TRUE(matches(out, mx::grouped_reference(inputs), 304));

    const Tensor grad = normal_tensor(DType::bfloat16, {11, 5}, random);
    const Tensor out_a(DType::float32, {11, 304});
    mx_grouped_matmul_backward(grad, b.view, offsets, {.a = out_a.view()});
    EXPECT_TRUE(matches(out_a, mx::grouped_backward_reference(grad, b.view, offsets).a, 5));
  }
}

TEST_P(TensorScalesOnGpu, DoNotReachAnEmptySum) {
  const Tensor nan(DType::float32, {}, {NAN});
  const Tensor no_columns(DType::uint8, {2, 0});
  const MXTensor shallow{no_columns, no_columns, MXFormat::nvfp4, std::nullopt, nan.view()};
  const Tensor bias(DType::float32, {2}, {1, 2});
  const Tensor out(DType::float32, {2, 2});
  mx_matmul(shallow, shallow, out, {bias});
  EXPECT_TRUE(identical(out.values(), {1, 2, 1, 2}));

  const Tensor no_rows(DType::uint8, {0, 8});
  const Tensor out_a(DType::float32, {1, 16});
  mx_matmul_backward(Tensor(DType::float32, {1, 0}),
                     {no_rows, no_rows, MXFormat::nvfp4, std::nullopt, nan.view()},
                     {.a = out_a.view()});
  EXPECT_TRUE(identical(out_a.values(), std::vector(16, 0.0)));
}

TEST_P(PortableMatmul, ManyRowsTakeSeveralRounds) {
  Random random(0);
  random.layout = Layout::aligned;
  ASSERT_LT(
      mx::on_cuda::make_cuda_matmul_plan({.shape = {65600, 1, 1}}, cuda::Gpu::h100()).round_rows,
      65600);
  const Tensor a = normal_tensor(DType::bfloat16, {65600, 1}, random);
  const Packed b = random_packed(MXFormat::e2m1, {1}, 1, random);
  const Tensor out(DType::float32, {65600, 1});
  mx_matmul(a, b.view, out);
  EXPECT_TRUE(
      close(out.values(), mx::matmul_reference({TensorView(a), b.view, {}}), DType::float32));
}

// Several tiles each way, more stages than the ring holds, and clusters of any size.
TEST_P(HopperMatmul, EveryTileMatchesReference) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::bfloat16;
  for (int tile = 0; tile < std::ssize(mx::on_cuda::hopper_tiles); ++tile) {
    SCOPED_TRACE(text("tile ", tile));
    const mx::on_cuda::HopperTile& shape = mx::on_cuda::hopper_tile(tile);
    const auto check = [&](int64_t m, int64_t n, int64_t stages, int split) {
      const int64_t k =
          (stages * shape.chunks * mx::on_cuda::chunk_size) - (32 * random.between(0, 3));
      test_switches::forced_tile = {tile, split};
      if (shape.folded) return check_fast(random, m, n, k);
      check_matmul(random, {m}, n, k, shape.format);
    };
    check(shape.tokens + 1, shape.rows() + random.between(1, 2), 1, 1);
    check(shape.tokens - 3, 7, shape.stages() + 2, 1);
    check(shape.tokens - 1, 10, 9 - (tile % 7), 8 - (tile % 7));
  }
  test_switches::forced_tile.reset();
}

// The copies of scales are aligned words, wherever the rows of scales start.
TEST_P(HopperMatmul, TakesScalesAtEveryAlignment) {
  Random random(0);
  random.layout = Layout::aligned;
  const Tensor a = normal_tensor(DType::bfloat16, {2, 544}, random);
  for (const MXFormat format : {MXFormat::e2m1, MXFormat::nvfp4}) {
    Packed whole = random_packed(format, {70}, 672, random);
    for (const int64_t first : {1, 2, 3}) {
      SCOPED_TRACE(text(mx::name_of(format), ", from scale ", first));
      MXTensor b = whole.view;
      b.k = 544;
      b.data = narrowed(b.data, mx::data_bytes(format, 544));
      b.scale = narrowed(b.scale, mx::block_count(format, 544));
      b.scale.data = advanced(b.scale.data, first);
      const Tensor out(DType::float32, {2, 70});
      mx_matmul(a, b, out);
      EXPECT_TRUE(matches(out, mx::matmul_reference({TensorView(a), b, {}}), 544));
    }
  }
}

TEST_P(HopperMatmul, BlocksPersistOverSeveralTiles) {
  Random random(0);
  random.layout = Layout::aligned;
  const int64_t tiles = cuda::installation().gpus[0].multiprocessors + 3;
  test_switches::forced_tile = {2, 1};
  check_matmul(random, {(16 * tiles) - 5}, 30, 288, MXFormat::e2m1);
  test_switches::forced_tile.reset();
}

}  // namespace
}  // namespace tilewright::test
