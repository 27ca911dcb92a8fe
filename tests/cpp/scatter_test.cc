// Tests scatter_mean and scatter_mean_div against their references, and with bad indices.
#include "ops/scatter/scatter.h"

#include <algorithm>

#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Scatter);
TILEWRIGHT_CPU_SUITE(CpuScatter);
TILEWRIGHT_GPU_SUITE(GpuScatter, cuda::Tier::portable);

TEST_P(Scatter, DivMatchesReference) {
  for_each_seed(120, [](Random& random) {
    const DType dtype = random.float_dtype();
    const Dims rows = random.shape(2, 2500);
    const Dims shape = joined(rows, random.shape(2, 8000 / std::max<int64_t>(product(rows), 2)));
    const Tensor src = normal_tensor(dtype, shape, random);
    Tensor count(
        random.pick({DType::float32, DType::int64, DType::int32, DType::int16, DType::uint8}), rows,
        random);
    count.fill([&](int64_t) { return static_cast<double>(random.between(-2, 9)); });
    expect_result(random, dtype, shape, scatter::div_reference(src, count),
                  [&](Tensor& out, const Context& context) {
                    const bool in_place = random.one_in(3);
                    if (in_place) out.assign(src.values());
                    scatter_mean_div(in_place ? out : src, count, out, context);
                  });
  });
}

// A product is one float32 operation, so this pins down the 16-bit conversions bit for bit: every
// code on the way in, and ties, subnormals and overflow on the way out.
TEST_P(Scatter, DivRoundsEveryCodeToNearestEven) {
  for (const auto& [dtype, format] :
       {std::pair{DType::float16, formats::float16}, {DType::bfloat16, formats::bfloat16}}) {
    std::vector<std::uint16_t> codes(1 << 16);
    for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::uint16_t>(i);
    for (const float count : {0.0F, 2.0F, 3.0F, 2.0F / 3, 1024.0F}) {
      const float factor = count == 0 ? 1 : 1 / count;
      std::vector<double> want(codes.size());
      std::ranges::transform(codes, want.begin(), [&, &format = format](std::uint16_t code) {
        return format.decode(format.encode(static_cast<float>(format.decode(code)) * factor));
      });
      for (const Dims& shape : {Dims{1, 1 << 16}, Dims{1 << 16, 1}}) {  // both orders of lanes
        const Tensor out(dtype, shape);
        const Tensor src(dtype, shape);
        const Tensor divisor(DType::float32, {}, {count});
        std::ranges::copy(codes, static_cast<std::uint16_t*>(src.view().data));
        scatter_mean_div(src, broadcast(divisor, {shape[0]}), out);
        EXPECT_TRUE(identical(out.values(), want)) << text(dtype, " / ", count);
      }
    }
  }
}

enum class Spread : std::uint8_t { uniform, skewed, sorted };

void check_mean(Random& random, const Dims& shape, int dim, const Dims& index_shape,
                int64_t segments, Spread spread) {
  SCOPED_TRACE(text(shape, " by ", index_shape, " along ", dim));
  const DType dtype = random.float_dtype();
  Tensor src = normal_tensor(dtype, shape, random);
  if (product(shape) > 0 && random.one_in(8)) src.set(random.between(0, product(shape) - 1), NAN);
  std::vector<double> targets(static_cast<std::size_t>(product(index_shape)));
  for (double& target : targets) {
    const bool crowd = spread != Spread::uniform && !random.one_in(3);
    target = static_cast<double>(crowd ? segments / 3 : random.between(0, segments - 1));
  }
  const DType index_dtype = random.pick({DType::int32, DType::int64});
  Tensor index = spread == Spread::sorted ? Tensor(index_dtype, index_shape)
                                          : Tensor(index_dtype, index_shape, random);
  if (spread == Spread::sorted) std::ranges::sort(targets);
  index.assign(targets);

  Dims out_shape = shape;
  out_shape[dim] = segments;
  const bool include_out = random.one_in(3);
  const Tensor before = normal_tensor(dtype, out_shape, random);
  const Array<Sum> want = scatter::reduce_reference(src, index, before, Reduction::mean, dim,
                                                    {.include_out = include_out})
                              .values;
  expect_result(random, dtype, out_shape, want, [&](Tensor& out, const Context& context) {
    if (include_out) out.assign(before.values());
    scatter_mean(src, index, out, dim, {.include_out = include_out}, context);
  });
  if (!on_gpu()) return;

  // Atomics make one running float32 sum, whose error grows with the root of its length.
  Array<Sum> loose = want;
  const double slack = std::max(1.0, std::sqrt(static_cast<double>(shape[dim])) / 16);
  for (int64_t i = 0; i < loose.size(); ++i) loose[i].magnitude *= slack;
  Tensor out(dtype, out_shape, random, Tensor::Use::output);
  if (include_out) out.assign(before.values());
  scatter_mean(src, index, out, dim, {.include_out = include_out, .deterministic = false});
  EXPECT_TRUE(close(out.values(), loose, dtype));
  EXPECT_TRUE(out.gaps_are_intact());
}

Spread any_spread(Random& random) {
  return random.pick({Spread::uniform, Spread::skewed, Spread::sorted});
}

TEST_P(Scatter, MeanMatchesReferenceWithEveryFormOfIndex) {
  for_each_seed(150, [](Random& random) {
    const Dims outer = random.shape(2, 4);
    const Dims shape = joined(appended(outer, random.size(60)), random.shape(2, 70));
    Dims index_shape{shape[outer.size()]};
    if (shape.size() > 1 && random.one_in(2)) {
      index_shape = slice(shape, 0, static_cast<int>(random.between(2, shape.size())));
      for (int axis = 0; axis < index_shape.size(); ++axis) {
        if (random.one_in(5)) index_shape[axis] = 1;
      }
    }
    check_mean(random, shape, outer.size(), index_shape, random.between(1, 20), any_spread(random));
  });
}

TEST_P(Scatter, MeanMatchesReferenceWithSeveralTables) {
  for_each_seed(8, [](Random& random) {
    const int64_t rows = random.between(8192, 16383);
    const int64_t batches = random.between(1, 2);
    check_mean(random, {batches, rows, random.pick({1, 2, 3, 4, 7, 15, 19})}, 1,
               random.one_in(2) ? Dims{rows} : Dims{batches, rows}, random.between(1, 500),
               any_spread(random));
  });
}

TEST_P(Scatter, MeanMatchesReferenceOverASortedIndex) {
  Random random(0);
  check_mean(random, {17000, 17}, 0, {17000}, 900, Spread::sorted);
  // Tables this large would leave the cache, so the index is sorted first.
  check_mean(random, {700, 1030}, 0, {700}, 1100, Spread::skewed);
  check_mean(random, {2, 3000, 16}, 1, {2, 3000}, 65537, Spread::skewed);
}

TEST_P(Scatter, MeanOfManyEqualValuesDoesNotDrift) {
  const Tensor tenth(DType::float32, {}, {0.1});
  const Tensor zero(DType::int32, {}, {0});
  for (const int64_t width : {1, 16}) {
    const Tensor out(DType::float32, {1, width});
    scatter_mean(broadcast(tenth, {200'000, width}), broadcast(zero, {200'000}), out, 0);
    for (const double mean : out.values()) EXPECT_NEAR(mean, 0.1F, 2e-8);
  }
}

TEST_P(CpuScatter, BadIndexIsFoundAnywhereBeforeOutChanges) {
  for_each_seed(60, [](Random& random) {
    const int64_t rows = random.between(1, 300);
    const Tensor src = normal_tensor(DType::float32, {rows, 3}, random);
    Tensor index(random.pick({DType::int32, DType::int64}), {rows}, std::vector(300, 2.0));
    const int64_t position = random.between(0, rows - 1);
    const auto bad = random.pick<int64_t>({-1, 5, INT32_MIN, INT32_MAX});
    index.set(position, static_cast<double>(bad));
    const Tensor out(DType::float32, {5, 3}, std::vector(15, 7.0));
    for_each_schedule(random, [&](const Context& context) {
      EXPECT_EQ(message_of<IndexError>([&] { scatter_mean(src, index, out, 0, {}, context); }),
                text("scatter_mean: index[", position, "] must be in [0, 5), got ", bad));
    });
    EXPECT_TRUE(identical(out.values(), std::vector(15, 7.0)));
  });
}

// Each has a segment that holds leaves; the long ones a branch, in a second list or copy too.
TEST_P(GpuScatter, EveryKernelMatchesReference) {
  for_each_dtype_and_alignment([](Random& random) {
    for (const int64_t width : {3, 8})
      check_mean(random, {600, width}, 0, {600}, 9, Spread::skewed);
    const Tensor src = normal_tensor(random.float_dtype(), {70, 24}, random);
    const Tensor count(DType::uint16, {70}, std::vector(70, 3.0));
    expect_result(random, src.view().dtype, {70, 24}, scatter::div_reference(src, count),
                  [&](Tensor& out, const Context&) { scatter_mean_div(src, count, out); });
  });
  Random random(0);
  check_mean(random, {2, 50'000, 1}, 1, {2, 50'000}, 5, Spread::skewed);
  random.dtype = DType::float32;
  check_mean(random, {2, 50'000, 4}, 1, {50'000}, 5, Spread::skewed);
  random.dtype = DType::bfloat16;
  check_mean(random, {50'000, 8}, 0, {50'000}, 5, Spread::sorted);
}

TEST_P(GpuScatter, ABadIndexSkipsItsRowAndIsThrownOnceLater) {
  for_each_seed(40, [](Random& random) {
    const Dims shape{random.between(2, 50), random.between(2, 9)};
    const int dim = static_cast<int>(random.between(0, 1));
    const Tensor src(DType::float32, shape, std::vector(450, 6.0));
    Tensor index(random.pick({DType::int32, DType::int64}), shape, random, Tensor::Use::output);
    index.fill([](int64_t) { return 2; });
    const int64_t position = random.between(0, product(shape) - 2);
    const auto bad = random.pick<int64_t>({-1, 5, INT32_MIN, INT32_MAX});
    index.set(position, static_cast<double>(bad));
    index.set(random.between(position + 1, product(shape) - 1), 77);

    Dims out_shape = shape;
    out_shape[dim] = 5;
    const Tensor out(DType::float32, out_shape);
    scatter_mean(src, index, out, dim, {.deterministic = random.one_in(2)});
    EXPECT_EQ(
        message_of<IndexError>(synchronize),
        text("scatter_mean: index", unravel(position, shape), " must be in [0, 5), got ", bad));
    for (const double mean : out.values()) EXPECT_TRUE(mean == 0 || mean == 6) << mean;
  });
}

TEST_P(GpuScatter, TheLargestIndexGivesTheSize) {
  for_each_seed(30, [](Random& random) {
    const int64_t rows = random.between(1, 9000);
    const Tensor src(DType::float32, {rows});
    Tensor index(DType::int64, {rows}, random, Tensor::Use::output);
    index.fill(
        [&](int64_t) { return static_cast<double>(random.between(-50, random.pick({-1, 900}))); });
    const auto size = [&] {
      return scatter::segments_spec("scatter_mean", src, floats, {index}, 0, {}, {}).shape[0];
    };
    EXPECT_EQ(size(), std::max(std::ranges::max(index.values()) + 1, 0.0));

    const int64_t position = random.between(0, rows - 1);
    index.set(position, 0x1p60);
    EXPECT_EQ(message_of<IndexError>(size),
              text("scatter_mean: index[", position, "] must be in [0, ", max_elements, "), got ",
                   int64_t{1} << 60));
  });
}

TEST_P(GpuScatter, AnIndexPastTheLimitIsRefused) {
  const Tensor value(DType::float32, {}, {1});
  const Tensor zero(DType::int32, {}, {0});
  const Tensor out(DType::float32, {1});
  EXPECT_EQ(message_of<ValueError>([&] {
              scatter_mean(broadcast(value, {INT32_MAX}), broadcast(zero, {INT32_MAX}), out);
            }),
            "scatter_mean: index must have fewer than 2^31 - 1 elements on a GPU, not counting "
            "those that a row shares, got 2147483647");
}

}  // namespace
}  // namespace tilewright::test
