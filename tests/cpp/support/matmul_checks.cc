// Makes a random mx_matmul, and compares its result with the reference.
#include "support/matmul_checks.h"

#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/matmul.h"
#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

/// Gaussian values, quantised.
Packed gaussian(MXFormat format, int64_t rows, int64_t k, Random& random) {
  Packed packed(format, {rows}, k, random, Tensor::Use::output, random.between(0, 1));
  mx_quantize(normal_tensor(DType::float32, {rows, k}, random), packed.view);
  synchronize();
  return packed;
}

}  // namespace

bool forces_hopper_tile() {
  return test_switches::forced_tile && test_switches::cuda_tier == cuda::Tier::hopper;
}

MXFormat random_activation_format(Random& random) {
  const MXFormat format = random.pick(all_formats);
  return forces_hopper_tile() && mx::describe(format).has_tensor_scale ? MXFormat::e4m3 : format;
}

void check_matmul(Random& random, const Dims& rows, int64_t n, int64_t k,
                  std::optional<MXFormat> format) {
  const MXFormat of_b = format.value_or(random_weight_format(random));
  const MXFormat of_a = random_activation_format(random);
  const bool is_packed = random.one_in(2);
  k = allowed_length_from(of_b, is_packed ? allowed_length_from(of_a, k) : k);
  SCOPED_TRACE(text(rows, " x ", n, " x ", k, ", ", is_packed ? mx::name_of(of_a) : "plain", " by ",
                    mx::name_of(of_b)));

  Packed b = random_packed(of_b, {n}, k, random);
  Packed packed = random_packed(of_a, rows, is_packed ? k : 0, random);
  for (Packed* operand : {&b, &packed}) now_and_then_a_nan_scale(*operand, random, 6);
  const Tensor plain = normal_tensor(random.float_dtype(), appended(rows, k), random);
  const Tensor bias = normal_tensor(random.float_dtype(), {n}, random);
  const mx::MatmulInputs inputs{
      is_packed ? mx::Activations(MXTensor(packed.view)) : mx::Activations(TensorView(plain)),
      b.view,
      {.bias = random.one_in(2) ? std::optional<TensorView>(bias) : std::nullopt}};
  Array<Sum> want = mx::matmul_reference(inputs);
  // Tensor cores truncate, and so may lose a last place of the sum at each step of 16 along K.
  const double slack = on_gpu() ? 2 + (static_cast<double>(k) / 64) : 1;
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude *= slack;
  expect_result(random, random.one_in(2) ? DType::float32 : random.float_dtype(), appended(rows, n),
                want, [&](Tensor& out, const Context& context) {
                  std::visit(
                      [&](const auto& a) { mx_matmul(a, inputs.b, out, inputs.options, context); },
                      inputs.a);
                });
}

void check_fast(Random& random, int64_t m, int64_t n, int64_t k) {
  SCOPED_TRACE(text(m, " x ", n, " x ", k));
  const Packed a = gaussian(MXFormat::e4m3, m, k, random);
  Packed b = gaussian(MXFormat::e2m1, n, k, random);
  b.scale.set(0, mx::nan_scale);
  const Tensor bias = normal_tensor(DType::float32, {n}, random);
  const mx::MatmulInputs inputs{MXTensor(a.view), b.view, {bias, Precision::fast}};
  const Tensor out(DType::float32, {m, n});
  mx::matmul(inputs, out, {});
  const std::vector<double> got = out.values();
  const Array<Sum> want = mx::matmul_reference(inputs);
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < want.size(); ++i) {
    const double value = got[static_cast<std::size_t>(i)];
    ASSERT_EQ(std::isnan(value), i % n == 0) << i;
    if (i % n == 0) continue;
    // Relative to a typical result. A GPU rounds only the sums, and a CPU the activations.
    ASSERT_NEAR(value, want[i].value, (on_gpu() ? 1e-2 : 4e-2) * std::sqrt(k)) << i;
    errors += std::pow(value - want[i].value, 2);
    squares += std::pow(want[i].value, 2);
  }
  EXPECT_LE(std::sqrt(errors), 1e-2 * std::sqrt(squares));
}

}  // namespace tilewright::test
