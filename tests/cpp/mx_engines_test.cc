// The CPU's matrix engines: which one a product gets, and the edges that each has of its own.
#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cpu/engine.h"
#include "support/harness.h"
#include "support/matmul_checks.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_CPU_SUITE(Engines);
TILEWRIGHT_CPU_SUITE(FastEngines);

/// On each side of every change of engine or loop.
constexpr auto row_counts = {1, 3, 4, 6, 9, 10, 13, 16, 17, 21, 32, 33, 49};

std::string engine_for(const mx::on_cpu::ProductKind& kind,
                       const cpu::Machine& machine = test_switches::machine()) {
  const std::string name = mx::on_cpu::choose_engine(kind, machine).geometry.name;
  return name.substr(0, name.find(','));
}

TEST_P(Engines, TilesTakeEveryFormatDtypeAndDirection) {
  const bool has_tiles = name_of(cpu::machine().isa) == "amx";
  for (const MXFormat format : all_formats) {
    for (const mx::on_cpu::Direction direction :
         {mx::on_cpu::Direction::forward, mx::on_cpu::Direction::backward}) {
      for (const int terms : {1, 2, 3}) {
        for (const int64_t m : {4, 33, 1000}) {
          EXPECT_EQ(engine_for({direction, format, terms, Precision::exact, {m, 7, 48}}) == "AMX",
                    has_tiles);
        }
      }
    }
  }
}

TEST_P(Engines, TheBFloat16DotProductIsUsedOnlyWhereItIsFast) {
  const mx::on_cpu::ProductKind kind{
      mx::on_cpu::Direction::forward, MXFormat::e2m1, 1, Precision::exact, {2, 64, 64}};
  cpu::Machine machine = cpu::machine();
  machine.tuning.fast_bfloat16_dot = false;
  EXPECT_EQ(engine_for(kind, machine), "float32");
  machine.tuning.fast_bfloat16_dot = true;
  EXPECT_EQ(engine_for(kind, machine),
            name_of(cpu::vector_isa(machine.isa)) == "avx512_bf16" ? "bfloat16" : "float32");
}

TEST_P(Engines, MatchTheReferenceForEveryFormatAndNumberOfRows) {
  Random random(0);
  for (const MXFormat format : all_formats) {
    // A few terms dominate a sum of random FP8 codes, and every later addition rounds at their
    // size. Over a longer row, that alone would exceed what `close` allows any float32 sum.
    const int64_t longest = mx::describe(format).bits() == 4 ? 300 : 100;
    for (const int64_t m : row_counts) {
      const int64_t n = random.between(17, 40);
      check_matmul(random, {m}, n, random.between(1, longest), format);
    }
  }
  // Several panels each way, and more depth than any engine takes at a time for so many rows.
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    random.dtype = dtype;
    check_matmul(random, {33}, 2, 4200, MXFormat::e2m1);
    check_matmul(random, {70}, 70, 530, MXFormat::nvfp4);
    check_matmul(random, {270}, 3, 20);
    check_matmul(random, {22}, 270, 20);
  }
}

// The bfloat16 engine has two loops for 10 to 20 rows that only a large matrix reaches.
TEST_P(Engines, MatchTheReferenceOnALargeMatrix) {
  const mx::on_cpu::ProductKind kind{
      mx::on_cpu::Direction::forward, MXFormat::nvfp4, 1, Precision::exact, {13, 2000, 528}};
  if (engine_for(kind) != "bfloat16") GTEST_SKIP() << "this set lacks that engine";
  Random random(0);
  const Packed b = random_packed(kind.weights, {kind.shape.n}, kind.shape.k, random);
  for (const int64_t m : {11, 13}) {
    const Tensor a = normal_tensor(DType::bfloat16, {m, kind.shape.k}, random);
    const Tensor out(DType::float32, {m, kind.shape.n});
    mx_matmul(a, b.view, out);
    EXPECT_TRUE(
        close(out.values(), mx::matmul_reference({TensorView(a), b.view, {}}), DType::float32));
  }
}

// Whole steps of bfloat16 are read where they lie, unless their address or their stride forbids it.
TEST_P(Engines, BFloat16RowsGiveTheSameBitsWhereverTheyLie) {
  Random random(0);
  constexpr int64_t m = 27;
  constexpr int64_t size = 64;
  const Packed b = random_packed(MXFormat::e2m1, {size}, size, random);
  const Tensor a = normal_tensor(DType::bfloat16, {m, size}, random);
  const std::vector<double> values = a.values();
  std::vector<std::vector<double>> results;
  for (const auto& [offset, stride] : {std::pair(0, 64), {2, 70}, {1, 64}, {0, 65}, {0, 1024}}) {
    std::vector<std::uint16_t> bits(static_cast<std::size_t>(offset + (m * stride)), 0x7fc0);
    for (int64_t i = 0; i < m * size; ++i) {
      bits[static_cast<std::size_t>(offset + (i / size * stride) + (i % size))] =
          static_cast<std::uint16_t>(formats::bfloat16.encode(values[static_cast<std::size_t>(i)]));
    }
    const TensorView rows(bits.data() + offset, DType::bfloat16, {m, size}, {stride, 1});
    const Tensor out(DType::float32, {m, size});
    const Tensor back(DType::float32, {m, size});
    mx_matmul(rows, b.view, out);
    mx_matmul_backward(rows, b.view, {.a = back.view()});
    EXPECT_TRUE(
        close(out.values(), mx::matmul_reference({TensorView(a), b.view, {}}), DType::float32));
    EXPECT_TRUE(close(back.values(), mx::backward_reference(a, b.view).a, DType::float32));
    results.push_back(out.values());
    EXPECT_TRUE(identical(results.back(), results.front()));
  }
}

/// Ones on the diagonal, so that a product with it, either way, copies the activations.
Packed identity(int64_t size, Random& random) {
  Packed b(MXFormat::e4m3, {size}, size, random, Tensor::Use::output, 0);
  b.data.fill([&](int64_t i) { return i / size == i % size ? 0x38 : 0; });
  b.scale.fill([](int64_t) { return mx::scale_bias; });
  return b;
}

// The smallest float32 values have bits that no normal bfloat16 holds.
TEST_P(Engines, WideActivationsLoseNoBit) {
  Random random(0);
  const Packed b = identity(40, random);
  for (const auto& [dtype, lowest] :
       {std::pair(DType::float16, -24), {DType::float32, -60}, {DType::float32, -149}}) {
    for (const int64_t m : {5, 33}) {
      Tensor a(dtype, {m, 40});
      a.fill([&, low = lowest](int64_t) {
        return std::ldexp(random.pick({-1, 1}) * (1 + std::abs(random.normal())),
                          static_cast<int>(random.between(low, 12)));
      });
      const Tensor out(DType::float32, {m, 40});
      mx_matmul(a, b.view, out);
      EXPECT_TRUE(identical(out.values(), a.values())) << text(dtype, " from 2^", lowest);
      const Tensor back(DType::float32, {m, 40});
      mx_matmul_backward(a, b.view, {.a = back.view()});
      EXPECT_TRUE(identical(back.values(), a.values())) << text(dtype, " from 2^", lowest);
    }
  }
}

// The scaled gradient has bits that tiles would flush, though the gradient itself has none.
TEST_P(Engines, RowScalesCostASmallGradientNoBit) {
  Random random(0);
  Packed b = random_packed(MXFormat::nvfp4, {9}, 32, random);
  Tensor scales(DType::float32, {9});
  scales.fill([&](int64_t) { return 1e-5 * (1 + std::abs(random.normal())); });
  b.view.tensor_scale = scales.view();
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    Tensor grad(dtype, {5, 9});
    grad.fill([&](int64_t) { return 1e-30 * (1 + std::abs(random.normal())); });
    expect_result(random, DType::float32, {5, 32}, mx::backward_reference(grad, b.view).a,
                  [&](Tensor& out, const Context& context) {
                    mx_matmul_backward(grad, b.view, {.a = out.view()}, context);
                  });
  }
}

// Only the route on which the scale multiplies the sums gives the very same bits.
TEST_P(Engines, EqualRowScalesCountAsOne) {
  Random random(0);
  Packed b = random_packed(MXFormat::nvfp4, {40}, 32, random);
  const Tensor grad = normal_tensor(DType::bfloat16, {5, 40}, random);
  const auto gradient_with = [&](const Tensor& scales) {
    b.view.tensor_scale = scales.view();
    const Tensor out(DType::float32, {5, 32});
    mx_matmul_backward(grad, b.view, {.a = out.view()});
    return out.values();
  };
  EXPECT_TRUE(identical(gradient_with(Tensor(DType::float32, {40}, std::vector(40, 0.003))),
                        gradient_with(Tensor(DType::float32, {}, {0.003}))));
}

TEST_P(Engines, TheExpertsGradientIsNotRoundedToTheTokensDtype) {
  Random random(0);
  const Packed gate = random_packed(MXFormat::e2m1, {1, 32}, 32, random);
  const Packed up = random_packed(MXFormat::e2m1, {1, 32}, 32, random);
  const Packed down = random_packed(MXFormat::e2m1, {1, 32}, 32, random);
  const Tensor narrow = normal_tensor(DType::bfloat16, {8, 32}, random);
  const Tensor grad = normal_tensor(DType::float32, {8, 32}, random);
  const Tensor wide(DType::float32, {8, 32}, narrow.values());
  const Tensor index(DType::int32, {8, 1}, std::vector(8, 0.0));
  const Tensor weight(DType::float32, {8, 1}, std::vector(8, 1.0));
  const MXExperts experts{gate.view, up.view, down.view};
  expect_result(random, DType::float32, {8, 32},
                mx::experts_backward_reference(grad, {wide, index, weight, experts}).x,
                [&](Tensor& out, const Context& context) {
                  mx_experts_backward(grad, narrow, index, weight, experts, {.x = out.view()},
                                      context);
                });
}

// Whole numbers leave an activation's later terms zero, which must not meet an infinite weight.
TEST_P(Engines, AnInfinityOnEitherSideStaysOne) {
  for_each_seed(12, [](Random& random) {
    const int64_t m = random.pick(row_counts);
    const int64_t size = random.between(1, 70);
    Packed b = random_packed(MXFormat::e5m2, {size}, size, random);
    Tensor a(random.float_dtype(), {m, size});
    a.fill([&](int64_t) { return static_cast<double>(random.between(-3, 3)); });
    for (int turn = 0; turn < 2; ++turn) {
      b.data.set(random.between(0, (size * size) - 1), random.pick({0x7c, 0xfc}));
      a.set(random.between(0, (m * size) - 1), random.pick({INFINITY, -INFINITY, NAN}));
    }
    expect_result(
        random, DType::float32, {m, size}, mx::matmul_reference({TensorView(a), b.view, {}}),
        [&](Tensor& out, const Context& context) { mx_matmul(a, b.view, out, {}, context); });
    expect_result(random, DType::float32, {m, size}, mx::backward_reference(a, b.view).a,
                  [&](Tensor& out, const Context& context) {
                    mx_matmul_backward(a, b.view, {.a = out.view()}, context);
                  });
  });
}

TEST_P(Engines, ANanWithOnlyLowBitsStaysOne) {
  Random random(0);
  const Packed b = random_packed(MXFormat::e2m1, {3}, 32, random);
  std::vector<std::uint32_t> bits(5 * 32);
  bits[7] = 0x7f800001;
  for (const Precision precision : {Precision::exact, Precision::fast}) {
    const Tensor out(DType::float32, {5, 3});
    mx_matmul({bits.data(), DType::float32, {5, 32}}, b.view, out, {.precision = precision});
    for (int i = 0; const double value : out.values()) EXPECT_EQ(std::isnan(value), i++ < 3);
  }
}

// FP8 becomes bfloat16 by adding integers, which must give way under the scales at either end.
TEST_P(Engines, SeeEveryFp8CodeAroundTheRangeOfBFloat16) {
  const Tensor a(DType::bfloat16, {1, 32}, std::vector(32, 1.0));
  Tensor data(DType::uint8, {256, 32});
  data.fill([](int64_t i) { return static_cast<double>(i % 32 == i / 32 % 31 ? i / 32 : 0); });
  const Tensor out(DType::float32, {1, 256});
  for (const MXFormat format : {MXFormat::e4m3, MXFormat::e5m2}) {
    for (int byte = 0; byte < mx::nan_scale; byte += byte == 20 ? 215 : 1) {
      const Tensor scale(DType::uint8, {256, 1}, std::vector(256, 1.0 * byte));
      mx_matmul(a, {data, scale, format}, out);
      for (std::uint32_t code = 0; const double got : out.values()) {
        double want = std::ldexp(mx::describe(format).element.decode(code++), byte - 127);
        if (std::abs(want) >= 0x1p128) want *= INFINITY;
        const bool is_flushed = got == 0 && std::abs(want) < 0x1p-126;
        ASSERT_TRUE(got == want || is_flushed || (std::isnan(got) && std::isnan(want)))
            << text(mx::name_of(format), " code ", code - 1, " under scale ", byte, " gave ", got);
      }
    }
  }
}

// Long rows may go by way of float16, which must hold a weight exactly or give way.
TEST_P(Engines, SeesEveryE2m1CodeAroundTheRangeOfFloat16) {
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

TEST_P(Engines, GivesTheSameBitsWhereverAScaleIsPastFloat16) {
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

// A few rows first try a decoder that knows neither NaN codes nor the largest scales.
TEST_P(Engines, GiveTheSameBitsWhereverAnE4m3RowIsUnusual) {
  for_each_seed(20, [](Random& random) {
    const int64_t m = random.between(1, 7);
    const int64_t k = random.between(32, 200);
    Tensor a(DType::float32, {m, k});
    a.fill([&](int64_t) { return std::ldexp(random.normal(), -20); });
    Packed b = random_packed(MXFormat::e4m3, {50}, k, random);
    b.data.set(random.between(0, (50 * k) - 1), random.pick({0x7f, 0xff}));
    const int64_t row = random.between(0, 49);
    for (int64_t i = 0; i < 32; ++i)
      b.data.set((row * k) + i, static_cast<double>(random.between(0, 0x30)));
    b.scale.set(row * b.scale.view().shape[1], random.pick({246, 247, 254}));
    expect_result(
        random, DType::float32, {m, 50}, mx::matmul_reference({TensorView(a), b.view, {}}),
        [&](Tensor& out, const Context& context) { mx_matmul(a, b.view, out, {}, context); });
  });
}

/// 4-bit weights whose neighbouring scales lie as far apart as float32 sums allow.
Packed with_scattered_scales(int64_t n, int64_t k, Random& random) {
  const MXFormat format = random.pick({MXFormat::e2m1, MXFormat::nvfp4});
  Packed b = random_packed(format, {n}, allowed_length_from(format, k), random);
  b.scale.fill([&](int64_t) {
    if (random.one_in(300)) return static_cast<double>(nan_scale_of(format));
    return static_cast<double>(format == MXFormat::e2m1
                                   ? random.between(70, 180)
                                   : random.between(0, 0x7e) + random.pick({0, 0x80}));
  });
  return b;
}

// Each row uses one block, with whole numbers and a 127, so no engine need round it. Its result
// then shows that block's weights, whatever the scales around them.
TEST_P(FastEngines, LoseNoWeight) {
  for_each_seed(40, [](Random& random) {
    const int64_t m = random.pick(row_counts);
    const int64_t n = random.size(30);
    const Packed b = with_scattered_scales(
        n, m == 6 ? random.between(4097, 4300) : random.between(1, 700), random);
    const int64_t k = mx::logical_shape(b.view)[1];
    const int64_t block = mx::describe(b.view.format).block;
    Tensor a(random.float_dtype(), {m, k}, random, Tensor::Use::output);
    int64_t chosen = 0;
    a.fill([&](int64_t i) {
      if (i % k == 0) chosen = random.between(0, (k - 1) / block);
      const int64_t whole =
          i % k % block == 0 ? random.pick({-127, 127}) : random.between(-127, 127);
      return i % k / block == chosen ? std::ldexp(whole, static_cast<int>(i / k % 5)) : 0;
    });
    if (random.one_in(4)) a.set(random.between(0, (m * k) - 1), NAN);
    const mx::MatmulInputs inputs{TensorView(a), b.view, {.precision = Precision::fast}};
    expect_result(random, DType::float32, {m, n}, mx::matmul_reference(inputs),
                  [&](Tensor& out, const Context& context) { mx::matmul(inputs, out, context); });
  });
}

// Sums of 16 bits must hold the largest weights times the largest activations.
TEST_P(FastEngines, HoldTheLargestProducts) {
  const Tensor scale(DType::uint8, {1, 4}, std::vector(4, 127.0));
  for (const int64_t m : {1, 21}) {
    for (const double codes : {0x77, 0xff}) {
      const Tensor data(DType::uint8, {1, 64}, std::vector(64, codes));
      const Tensor a(DType::float32, {m, 128},
                     std::vector(static_cast<std::size_t>(m * 128), 127.0));
      const Tensor out(DType::float32, {m, 1});
      mx_matmul(a, {data, scale, MXFormat::e2m1}, out, {.precision = Precision::fast});
      for (const double value : out.values())
        EXPECT_EQ(value, (codes == 0x77 ? 6 : -6) * 127 * 128);
    }
  }
}

TEST_P(FastEngines, MoveAnActivationByAtMostA254thOfItsBlocksLargest) {
  for_each_seed(20, [](Random& random) {
    const int64_t m = random.pick(row_counts);
    const int64_t n = random.between(1, 20);
    const Packed b = with_scattered_scales(n, random.between(1, 300), random);
    const int64_t k = mx::logical_shape(b.view)[1];
    const int64_t block = mx::describe(b.view.format).block;
    Tensor a(DType::float32, {m, k});
    a.fill([&](int64_t) { return random.normal() * (random.one_in(50) ? 100 : 1); });

    const mx::MatmulInputs inputs{TensorView(a), b.view, {.precision = Precision::fast}};
    Array<Sum> want = mx::matmul_reference(inputs);
    const Array<double> values = to_doubles(a);
    const Array<double> weights = mx::dequantize_reference(b.view);
    for (int64_t i = 0; i < m * k; ++i) {
      const Range own = nth_part(i % k / block, block, k);
      double largest = 0;
      for (int64_t col = own.begin; col < own.end; ++col)
        largest = std::max(largest, std::abs(values[i - (i % k) + col]));
      for (int64_t row = 0; row < n; ++row) {  // `close` allows 2^-21 of a magnitude.
        want[(i / k * n) + row].magnitude +=
            0x1p21 * largest / 254 * std::abs(weights[(row * k) + (i % k)]);
      }
    }
    expect_result(random, DType::float32, {m, n}, want,
                  [&](Tensor& out, const Context& context) { mx::matmul(inputs, out, context); });
  });
}

TEST_P(FastEngines, NeverHideAnInfinityAndKeepZeros) {
  Random random(0);
  const Packed b = random_packed(MXFormat::e2m1, {1}, 200, random);
  for (const int64_t m : {int64_t{2}, int64_t{21}}) {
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
