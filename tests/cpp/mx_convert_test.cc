// Tests mx_quantize and mx_dequantize against their references.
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

MXFormat any_format(Random& random) {
  const int64_t last = std::ssize(mx::all_formats) - 1;
  return mx::all_formats[static_cast<std::size_t>(random.between(0, last))];
}

double largest_of(DType dtype) {
  if (dtype == DType::float32) return std::numeric_limits<float>::max();
  const FloatFormat format = dtype == DType::float16 ? formats::float16 : formats::bfloat16;
  return format.decode(format.max_code());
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
    if (out.tensor_scale) {
      EXPECT_TRUE(
          identical(out.tensor_scale->values(),
                    std::vector<double>(want.tensor_scale.begin(), want.tensor_scale.end())));
      EXPECT_TRUE(out.tensor_scale->gaps_are_intact());
    }
    EXPECT_TRUE(out.data.gaps_are_intact() && out.scale.gaps_are_intact());
  });
}

TEST_P(Mx, QuantizeGivesTheReferenceBytes) {
  for_each_seed(200, [](Random& random) {
    const DType dtype = random.float_dtype();
    const MXFormat format = any_format(random);
    const Dims shape = appended(random.shape(2, 5), allowed_length(format, random.size(1300)));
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
    const bool takes_rounding = mx::describe(format).scale == mx::ScaleType::e8m0;
    check_quantize(random, x, format,
                   takes_rounding ? random.pick(all_roundings) : ScaleRounding::floor);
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

// Each matrix has a size of its own, from the dtype's subnormals to its largest value.
TEST_P(Mx, QuantizeGivesTheReferenceBytesForMatricesOfEverySize) {
  for_each_seed(60, [](Random& random) {
    const DType dtype = random.float_dtype();
    const int64_t rows = random.between(1, 5);
    const int64_t k = 16 * random.between(1, 40);
    const bool is_half = dtype == DType::float16;
    const double largest = largest_of(dtype);
    Tensor x(dtype, {12, rows, k}, random);
    int of_matrix = 0;
    int of_block = 0;
    x.fill([&](int64_t i) {
      if (i % (rows * k) == 0) {
        const int64_t low = is_half ? -26 : -150;
        const int64_t high = is_half ? 16 : 128;
        of_matrix =
            static_cast<int>(random.pick({random.between(low, high), random.between(low, low + 36),
                                          high - random.between(0, 3)}));
      }
      if (i % 16 == 0) of_block = random.one_in(2) ? 0 : static_cast<int>(random.between(0, 22));
      if (random.one_in(3000)) return random.pick({std::nan(""), HUGE_VAL, -HUGE_VAL});
      return std::clamp(std::ldexp(random.normal(), of_matrix - of_block), -largest, largest);
    });
    check_quantize(random, x, MXFormat::nvfp4, ScaleRounding::floor);
  });
}

/// The values that `x` has after a trip through nvfp4, in its own dtype.
std::vector<double> through_nvfp4(const Tensor& x) {
  const mx::QuantizedSpec spec = mx::quantized_spec(x, MXFormat::nvfp4);
  Tensor data(spec.data.dtype, spec.data.shape);
  Tensor scale(spec.scale.dtype, spec.scale.shape);
  Tensor tensor_scale(DType::float32, spec.tensor_scale.value_or(ResultSpec{}).shape);
  const MutableMXTensor packed{data, scale, MXFormat::nvfp4, std::nullopt,
                               MutableTensorView(tensor_scale)};
  mx_quantize(x, packed);
  const Tensor out(x.view().dtype, x.view().shape);
  mx_dequantize(packed, out);
  return out.values();
}

// compressed-tensors' global scale overflows for the small ones, and the largest come back as Inf.
TEST_P(Mx, Nvfp4KeepsMatricesAtTheEndsOfTheirDtype) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const double size : {dtype == DType::float16 ? 1e-3 : 1e-37, largest_of(dtype)}) {
      Tensor x(dtype, {16});
      x.fill([&](int64_t i) { return size / 6 * formats::e2m1.decode(static_cast<unsigned>(i)); });
      const std::vector<double> want = x.values();
      const std::vector<double> got = through_nvfp4(x);
      for (std::size_t i = 0; i < want.size(); ++i) {
        EXPECT_NEAR(got[i], want[i], std::abs(want[i]) / 16) << text(dtype, ' ', size);
      }
    }
  }
}

TEST_P(Mx, Nvfp4LeavesABlockWithInfOutOfTheTensorScale) {
  std::vector<double> values(48, 1.5);
  values[16] = INFINITY;
  values[17] = 1e30;
  const std::vector<double> got = through_nvfp4(Tensor(DType::float32, {48}, values));
  for (std::size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(i / 16 == 1 ? std::isnan(got[i]) : std::abs(got[i] - 1.5) < 1e-6) << i;
  }
}

TEST_P(Mx, Nvfp4GivesEmptyAndZeroMatricesATensorScaleOfOne) {
  Random random(0);
  for (const Dims& rows : {Dims{}, Dims{0}, Dims{3}, Dims{2, 0}, Dims{2, 3}, Dims{0, 3}}) {
    for (const int64_t k : {0, 32}) {
      Tensor x(DType::float16, appended(rows, k));
      x.fill([](int64_t) { return 0.0; });
      Packed out(MXFormat::nvfp4, rows, k, random, Tensor::Use::output, 0);
      mx_quantize(x, out.view);
      const std::vector<double> ones(static_cast<std::size_t>(product(one_for_each_matrix(rows))),
                                     1);
      EXPECT_TRUE(out.tensor_scale && identical(out.tensor_scale->values(), ones)) << text(rows);
    }
  }
}

TEST_P(Mx, QuantizeRefusesWhatNvfp4CannotHold) {
  Tensor x(DType::float32, {2, 3, 16});
  Tensor data(DType::uint8, {2, 3, 8});
  Tensor scale(DType::uint8, {2, 3, 1});
  const auto expect_refusal = [](std::string_view words, const auto& call) {
    const std::string message = message_of<ValueError>(call);
    EXPECT_NE(message.find(words), std::string::npos) << message;
  };
  const auto quantize = [&](std::optional<MutableTensorView> tensor_scale,
                            ScaleRounding rounding = ScaleRounding::floor) {
    mx_quantize(x, {data, scale, MXFormat::nvfp4, std::nullopt, tensor_scale}, rounding);
  };
  Tensor right(DType::float32, {2, 1});
  Tensor shared(DType::float32, {1});
  Tensor by_row(DType::float32, {2, 3});
  MutableTensorView inside_x = right;
  inside_x.data = MutableTensorView(x).data;
  expect_refusal("out.tensor_scale must be given", [&] { quantize(std::nullopt); });
  expect_refusal("out.tensor_scale must have shape", [&] { quantize(MutableTensorView(shared)); });
  expect_refusal("out.tensor_scale must have shape", [&] { quantize(MutableTensorView(by_row)); });
  expect_refusal("out.tensor_scale must not", [&] { quantize(inside_x); });
  expect_refusal("scale_rounding",
                 [&] { quantize(MutableTensorView(right), ScaleRounding::even); });
  expect_refusal("multiple of 16",
                 [&] { mx::quantized_spec(Tensor(DType::float32, {2, 24}), MXFormat::nvfp4); });
}

std::vector<double> rounded(const Array<double>& values, DType dtype) {
  return Tensor(dtype, {values.size()}, {values.begin(), values.end()}).values();
}

TEST_P(Mx, DequantizeIsExactForEveryCodeAndScale) {
  for (const MXFormat format : mx::all_formats) {
    Tensor data(DType::uint8, {256, 256});
    Tensor scale(DType::uint8, {256, 32});
    const Tensor third(DType::float32, {}, {1.0 / 3});
    data.fill([](int64_t i) { return static_cast<double>(i % 256); });
    scale.fill([](int64_t i) { return static_cast<double>(i >> 5); });
    MXTensor t{data, scale, format};
    if (mx::describe(format).has_tensor_scale) t.tensor_scale = third.view();
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      const Tensor out(dtype, mx::logical_shape(t));
      mx_dequantize(t, out);
      EXPECT_TRUE(identical(out.values(), rounded(mx::dequantize_reference(t), dtype)))
          << text(mx::name_of(format), " to ", dtype);
    }
  }
}

TEST_P(Mx, DequantizeMatchesReference) {
  for_each_seed(110, [](Random& random) {
    const MXFormat format = any_format(random);
    const Dims rows = random.shape(2, 6);
    const Packed t = random_packed(format, rows, allowed_length(format, random.size(700)), random);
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
