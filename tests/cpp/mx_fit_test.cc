// Tests that mx_fit reports the loss of the bytes that it writes, and that GPTQ lowers that loss.
#include "ops/mx/fit/fit.h"
#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_CPU_SUITE(MxFit);

/// Each row's |F e|^2, for steps that take the columns from the last to the first.
std::vector<double> losses_of(const MXTensor& packed, const Tensor& weight, const Tensor& factor) {
  const auto k = static_cast<std::size_t>(weight.view().shape[1]);
  const Array<double> decoded = mx::dequantize_reference(packed);
  const std::vector<double> rounded(decoded.begin(), decoded.end());
  const std::vector<double> w = weight.values();
  const std::vector<double> f = factor.values();
  std::vector<double> losses(w.size() / k);
  for (std::size_t row = 0; row < losses.size(); ++row) {
    const std::size_t last = (row * k) + k - 1;
    for (std::size_t i = 0; i < k; ++i) {
      double term = 0;
      for (std::size_t j = 0; j <= i; ++j)
        term += f[(i * k) + j] * (w[last - j] - rounded[last - j]);
      losses[row] += term * term;
    }
  }
  return losses;
}

TEST_P(MxFit, FeedbackLowersTheLossThatItReports) {
  for_each_seed(8, [](Random& random) {
    const MXFormat format = random.pick(all_formats);
    const int64_t n = random.between(20, 70);
    const int64_t k = 32 * random.between(1, 2);
    Tensor weight(DType::float32, {n, k}, random, Tensor::Use::output);
    Tensor order(DType::int64, {k}, random, Tensor::Use::output);
    Tensor factor(DType::float32, {k, k}, random, Tensor::Use::output);
    weight.fill([&](int64_t) { return random.normal(); });
    order.fill([&](int64_t step) { return static_cast<double>(k - 1 - step); });
    factor.fill([&](int64_t at) { return at % k == at / k ? 1.5 : random.normal() / 4; });

    const auto fit = [&](const std::optional<mx::Feedback>& feedback, const Context& context) {
      Packed out(format, {n}, k, random, Tensor::Use::output, 0);
      const Tensor loss(DType::float32, {n}, random, Tensor::Use::output);
      if (out.tensor_scale) out.tensor_scale->assign({1});
      const Checked checked(mx::fit_name, mx::FitInputs{weight, format, 1, feedback});
      check_results_and_run(checked, {out.data, out.scale, loss}, context);
      std::pair losses{loss.values(), losses_of(out.view, weight, factor)};
      EXPECT_TRUE(out.data.gaps_are_intact() && out.scale.gaps_are_intact());
      return losses;
    };
    const auto total = [](const auto& losses) { return std::reduce(losses.begin(), losses.end()); };

    const auto first = fit(mx::Feedback{order, factor}, {});
    for (std::size_t row = 0; row < first.first.size(); ++row) {
      EXPECT_NEAR(first.first[row], first.second[row], 1e-3 * first.second[row]);
    }
    EXPECT_LT(total(first.second), total(fit(std::nullopt, {}).second));
    for_each_schedule(random, [&](const Context& context) {
      EXPECT_EQ(fit(mx::Feedback{order, factor}, context), first);
    });
  });
}

}  // namespace
}  // namespace tilewright::test
