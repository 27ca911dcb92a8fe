#include "ops/mx/mx.h"

#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Mx);

constexpr auto all_formats = {MXFormat::e4m3, MXFormat::e5m2, MXFormat::e2m1};
constexpr auto all_roundings = {ScaleRounding::floor, ScaleRounding::ceil, ScaleRounding::rceil,
                                ScaleRounding::even};

struct Packed {
  Packed(MXFormat element, const Dims& rows, int64_t length, Random& random, Tensor::Use use,
         int64_t spare_scales)
      : data(DType::uint8, appended(rows, mx::data_bytes(element, length)), random, use),
        scale(DType::uint8, appended(rows, mx::block_count(length) + spare_scales), random, use),
        view{data, scale, element, length} {}

  Tensor data;
  Tensor scale;
  MutableMXTensor view;
};

/// Finite elements, random padding nibbles and scales around 1, with NaN in any spare scale bytes.
Packed random_packed(MXFormat format, const Dims& rows, int64_t k, Random& random) {
  Packed packed(format, rows, k, random, Tensor::Use::output, random.between(0, 1));
  const int64_t largest = format == MXFormat::e2m1 ? 127 : mx::element_format(format).max_code();
  packed.data.fill([&](int64_t) {
    return static_cast<double>(random.between(0, largest) + random.pick({0, 128}));
  });
  const int64_t columns = packed.scale.view().shape[rows.size()];
  const int middle = mx::scale_bias - mx::element_format(format).max_exponent();
  packed.scale.fill([&](int64_t i) {
    return static_cast<double>(i % columns < mx::block_count(k) ? middle + random.between(-2, 1)
                                                                : 255);
  });
  return packed;
}

std::vector<double> as_doubles(const Array<std::uint8_t>& bytes) {
  return {bytes.begin(), bytes.end()};
}

void check_quantize(Random& random, const Tensor& x, MXFormat format, ScaleRounding rounding) {
  const Dims& shape = x.view().shape;
  SCOPED_TRACE(text(x.view().dtype, ' ', shape, " to ", mx::name_of(format)));
  const mx::QuantizedBytes want = mx::quantize_reference(x, format, rounding);
  for_each_schedule(random, [&](const Context& context) {
    Packed out(format, slice(shape, 0, shape.size() - 1), shape[shape.size() - 1], random,
               Tensor::Use::output, 0);
    mx_quantize(x, out.view, rounding, context);
    EXPECT_TRUE(identical(out.scale.values(), as_doubles(want.scale)));
    EXPECT_TRUE(identical(out.data.values(), as_doubles(want.data)));
    EXPECT_TRUE(out.data.gaps_are_intact() && out.scale.gaps_are_intact());
  });
}

TEST_P(Mx, QuantizeGivesTheReferenceBytes) {
  for_each_seed(150, [](Random& random) {
    const DType dtype = random.float_dtype();
    const Dims shape = appended(random.shape(2, 5), random.size(1300));
    const int64_t range = random.one_in(2) ? 4 : 140;  // with the wide one, subnormals and Inf
    const bool ties = random.one_in(2);
    Tensor x(dtype, shape, random);
    int exponent = 0;
    x.fill([&](int64_t i) {
      if (i % 32 == 0)
        exponent =
            static_cast<int>(random.between(-range, range) / (dtype == DType::float16 ? 5 : 1));
      if (range > 4 && random.one_in(500)) return static_cast<double>(NAN);
      const double value = ties ? std::round(random.normal() * 16) / 16 : random.normal();
      return i / 32 % 7 == 5
                 ? value * 0
                 : std::ldexp(
                       value,
                       exponent - (random.one_in(4) ? static_cast<int>(random.between(0, 30)) : 0));
    });
    check_quantize(random, x, random.pick(all_formats), random.pick(all_roundings));
  });
}

// Every bfloat16 magnitude is once among its neighbours, and once below a leader up to 64 times
// larger.
TEST_P(Mx, QuantizeGivesTheReferenceBytesForEveryBfloat16) {
  Random random(0);
  Tensor x(DType::bfloat16, {2, 1 << 15});
  x.fill([&](int64_t i) {
    const double value = formats::bfloat16.decode(static_cast<std::uint32_t>(i));
    return i >= 1 << 15 && i % 32 == 7 ? std::ldexp(value, static_cast<int>(random.between(0, 6)))
                                       : value;
  });
  for (const ScaleRounding rounding : all_roundings)
    check_quantize(random, x, MXFormat::e2m1, rounding);
  check_quantize(random, x, MXFormat::e4m3, ScaleRounding::rceil);
  check_quantize(random, x, MXFormat::e5m2, ScaleRounding::even);
}

std::vector<double> rounded(const Array<double>& values, DType dtype) {
  return Tensor(dtype, {values.size()}, {values.begin(), values.end()}).values();
}

TEST_P(Mx, DequantizeIsExactForEveryCodeAndScale) {
  for (const MXFormat format : all_formats) {
    Tensor data(DType::uint8, {256, 256});
    Tensor scale(DType::uint8, {256, 16});
    data.fill([](int64_t i) { return static_cast<double>(i % 256); });
    scale.fill([](int64_t i) { return static_cast<double>(i >> 4); });
    const MXTensor t{data, scale, format};
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      const Tensor out(dtype, mx::logical_shape(t));
      mx_dequantize(t, out);
      EXPECT_TRUE(identical(out.values(), rounded(mx::dequantize_reference(t), dtype)))
          << text(mx::name_of(format), " to ", dtype);
    }
  }
}

TEST_P(Mx, DequantizeMatchesReference) {
  for_each_seed(80, [](Random& random) {
    const Packed t =
        random_packed(random.pick(all_formats), random.shape(2, 6), random.size(700), random);
    const Array<double> values = mx::dequantize_reference(t.view);
    Array<Sum> want(values.size());
    for (int64_t i = 0; i < want.size(); ++i) want[i].value = values[i];
    expect_result(
        random, random.float_dtype(), mx::logical_shape(t.view), want,
        [&](Tensor& out, const Context& context) { mx_dequantize(t.view, out, context); });
  });
}

void check_matmul(Random& random, const Dims& rows, int64_t n, int64_t k) {
  SCOPED_TRACE(text(rows, " x ", n, " x ", k));
  Packed b =
      random_packed(random.one_in(2) ? MXFormat::e2m1 : random.pick(all_formats), {n}, k, random);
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
  expect_result(random, random.one_in(2) ? DType::float32 : random.float_dtype(), appended(rows, n),
                mx::matmul_reference(inputs), [&](Tensor& out, const Context& context) {
                  std::visit(
                      [&](const auto& a) { mx_matmul(a, inputs.b, out, inputs.options, context); },
                      inputs.a);
                });
}

TEST_P(Mx, MatmulMatchesReferenceOnFewRows) {
  for_each_seed(100, [](Random& random) {
    check_matmul(random, random.shape(2, 8), random.size(60), random.size(300));
  });
}

TEST_P(Mx, MatmulMatchesReferenceOnManyRows) {
  for_each_seed(50, [](Random& random) {
    check_matmul(random, {random.between(9, 70)}, random.size(50), random.size(130));
  });
}

TEST_P(Mx, MatmulMatchesReferenceAcrossTiles) {
  for_each_seed(2, [](Random& random) {
    check_matmul(random, {random.between(1, 8)}, 13, random.between(4097, 8300));
    check_matmul(random, {random.between(1, 8)}, random.between(1537, 1600), 40);
    check_matmul(random, {17}, 13, random.between(513, 1100));
    check_matmul(random, {2, random.between(65, 80)}, random.between(193, 220), 33);
  });
}

// One-hot activations pick each weight out on its own, on both paths and from both kinds of word.
TEST_P(Mx, MatmulSeesEveryE2m1CodeAtEveryScale) {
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

}  // namespace
}  // namespace tilewright::test
