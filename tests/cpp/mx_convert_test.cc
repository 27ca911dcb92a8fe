#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Mx);

constexpr auto all_roundings = {ScaleRounding::floor, ScaleRounding::ceil, ScaleRounding::rceil,
                                ScaleRounding::even};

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

}  // namespace
}  // namespace tilewright::test
