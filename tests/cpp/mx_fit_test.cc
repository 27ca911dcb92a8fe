// Tests that mx_fit lowers the loss that it promises to, in any layout and on any schedule.
// tests/python/test_rounding.py compares its choices with the published algorithm.
#include "ops/mx/fit/fit.h"
#include "support/harness.h"
#include "support/packed.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_CPU_SUITE(MxFit);

/// The sum of all rows' |F e|^2, for steps that take the columns from the last to the first.
double loss_of(const std::vector<double>& rounded, const Tensor& weight, const Tensor& factor) {
  const auto k = static_cast<std::size_t>(weight.view().shape[1]);
  const std::vector<double> w = weight.values();
  const std::vector<double> f = factor.values();
  double loss = 0;
  for (std::size_t last = k - 1; last < w.size(); last += k) {
    for (std::size_t i = 0; i < k; ++i) {
      double term = 0;
      for (std::size_t j = 0; j <= i; ++j)
        term += f[(i * k) + j] * (w[last - j] - rounded[last - j]);
      loss += term * term;
    }
  }
  return loss;
}

TEST_P(MxFit, FeedbackLowersTheLoss) {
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
      if (out.tensor_scale) out.tensor_scale->assign({1});
      const Checked checked(mx::fit_name, mx::FitInputs{weight, format, feedback});
      check_results_and_run(checked, {out.data, out.scale}, context);
      const Array<double> values = mx::dequantize_reference(out.view);
      EXPECT_TRUE(out.data.gaps_are_intact() && out.scale.gaps_are_intact());
      return std::vector<double>(values.begin(), values.end());
    };

    const std::vector<double> alone = fit(std::nullopt, {});
    const double plain_loss = loss_of(alone, weight, factor);
    EXPECT_LT(plain_loss, 0.02 * loss_of(std::vector<double>(alone.size()), weight, factor));
    const std::vector<double> fitted = fit(mx::Feedback{order, factor}, {});
    EXPECT_LT(loss_of(fitted, weight, factor), 0.95 * plain_loss);
    for_each_schedule(random, [&](const Context& context) {
      EXPECT_TRUE(identical(fit(mx::Feedback{order, factor}, context), fitted));
    });
  });
}

}  // namespace
}  // namespace tilewright::test
