// Tests gradient_report, check_and_unscale and clip_to_norm.
#include "ops/finite/gradients.h"

#include <limits>

#include "support/harness.h"
#include "tilewright/error.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Gradients);

constexpr auto dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::float64};
constexpr double infinity = std::numeric_limits<double>::infinity();
using Values = std::vector<double>;

/// Poisoned outputs in random layouts.
struct Results {
  Results(int64_t count, Random& random)
      : norm(DType::float64, {}, random, Tensor::Use::output),
        nans(DType::int64, {count}, random, Tensor::Use::output),
        infs(DType::int64, {count}, random, Tensor::Use::output) {}

  Tensor norm;
  Tensor nans;
  Tensor infs;
};

std::pair<Values, Values> expected_counts(const std::vector<TensorView>& views) {
  std::pair<Values, Values> result;
  for (const TensorView& view : views) {
    const finite::Counts counts = finite::reference_counts(view);
    result.first.push_back(static_cast<double>(counts.nans));
    result.second.push_back(static_cast<double>(counts.infs));
  }
  return result;
}

/// Returns the norm, which must have the same bits on every schedule.
double expect_report(Random& random, const std::vector<TensorView>& views, double norm_type = 2) {
  const double want = finite::reference_norm(views, norm_type);
  const auto counts = expected_counts(views);
  Values first;
  for_each_schedule(random, [&](const Context& context) {
    const Results out(std::ssize(views), random);
    gradient_report(views, out.norm, {out.nans, out.infs}, norm_type, context);
    EXPECT_EQ(std::pair(out.nans.values(), out.infs.values()), counts);
    if (first.empty()) first = out.norm.values();
    EXPECT_TRUE(identical(out.norm.values(), first));
  });
  if (std::isfinite(want)) {
    EXPECT_NEAR(first[0], want, want * 0x1p-21);
  } else {
    EXPECT_TRUE(identical(first, {want}));
  }
  return first[0];
}

/// In half of all lists, a few values are NaN or infinite. The gaps always hold NaN.
std::vector<Tensor> random_list(Random& random, Tensor::Use use) {
  std::vector<Tensor> tensors;
  const bool spoiled = random.one_in(2);
  for (int64_t left = random.between(0, 4); left > 0; --left) {
    const Dims shape = random.one_in(20) ? Dims{70'001} : random.shape(3, 3000);
    Tensor& tensor = tensors.emplace_back(random.pick(dtypes), shape, random, use);
    tensor.fill([&](int64_t) { return random.normal(); });
    const int64_t count = element_count(tensor);
    for (int64_t bad = spoiled && count > 0 ? random.between(0, 3) : 0; bad > 0; --bad) {
      tensor.set(random.between(0, count - 1), random.pick<double>({NAN, infinity, -infinity}));
    }
  }
  return tensors;
}

TEST_P(Gradients, ReportMatchesReferenceOnRandomLists) {
  for_each_seed(60, [](Random& random) {
    const std::vector<Tensor> tensors = random_list(random, Tensor::Use::input);
    expect_report(random, {tensors.begin(), tensors.end()},
                  random.one_in(2) ? 2 : random.pick<double>({1, 0.5, 3, 400, infinity}));
  });
}

TEST_P(Gradients, NormNeitherOverflowsNorUnderflows) {
  Random random(0);
  for (const auto& [dtype, size] : {std::pair{DType::float32, 8e37},
                                    {DType::float32, 1e20},
                                    {DType::float32, 1e-21},
                                    {DType::float32, 1e-44},
                                    {DType::float32, -0.0},
                                    {DType::bfloat16, 8e37},
                                    {DType::bfloat16, 1e-39},
                                    {DType::float16, 1e4},
                                    {DType::float16, 1e-7},
                                    {DType::float64, 1e305},
                                    {DType::float64, 1e-312}}) {
    SCOPED_TRACE(text(dtype, ' ', size));
    Tensor tensor(dtype, {17'000});
    tensor.fill([&, unit = size](int64_t) { return unit * std::clamp(random.normal(), -4., 4.); });
    const double norm = expect_report(random, {tensor});
    EXPECT_TRUE(std::isfinite(norm) && (norm > 0) == (size > 0));
  }
}

TEST_P(Gradients, NormDoesNotDependOnAlignment) {
  for (const DType dtype : dtypes) {
    Values norms;
    for (const Layout layout : {Layout::aligned, Layout::shifted}) {
      Random random(0);
      Random values(1);
      random.layout = layout;
      Tensor tensor(dtype, {33'001}, random);
      tensor.fill([&](int64_t) { return values.normal(); });
      norms.push_back(expect_report(random, {tensor}));
    }
    EXPECT_EQ(norms[0], norms[1]);
  }
}

TEST_P(Gradients, CountsEveryElementOfALongList) {
  Random random(0);
  Tensor values(DType::float16, {140'000});
  values.fill([](int64_t i) { return i % 700 == 0 ? -infinity : NAN; });
  std::vector<TensorView> views{values};
  for (int64_t i = 0; i < 300; ++i) {
    views.emplace_back(advanced(values.view().data, 200 * i), DType::float16, Dims{i % 5}, device);
  }
  expect_report(random, views);
}

/// `apply` must multiply the tensors by `factor`, and write nothing else.
void expect_scaled(std::vector<Tensor>& tensors, double factor,
                   const std::function<void(const std::vector<MutableTensorView>&)>& apply) {
  std::vector<Array<Sum>> wanted;
  for (const Tensor& tensor : tensors) {
    Array<Sum>& want = wanted.emplace_back(element_count(tensor));
    int64_t i = 0;
    for (const double value : tensor.values()) want[i++].add(value * factor);
  }
  apply({tensors.begin(), tensors.end()});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_TRUE(close(tensors[i].values(), wanted[i], tensors[i].view().dtype));
    EXPECT_TRUE(tensors[i].gaps_are_intact());
  }
}

TEST_P(Gradients, UnscalesAndClipsRandomLists) {
  for_each_seed(25, [](Random& random) {
    for_each_schedule(random, [&](const Context& context) {
      std::vector<Tensor> tensors = random_list(random, Tensor::Use::output);
      const auto counts = expected_counts({tensors.begin(), tensors.end()});
      const Tensor inv_scale(DType::float32, {}, {random.pick({1.0, 0x1p-16, 0.3, 5.0})});
      const Results out(std::ssize(tensors), random);
      expect_scaled(tensors, inv_scale.values()[0], [&](const auto& views) {
        check_and_unscale(views, inv_scale, {out.nans, out.infs}, context);
      });
      EXPECT_EQ(std::pair(out.nans.values(), out.infs.values()), counts);

      tensors = random_list(random, Tensor::Use::output);
      const double norm = random.pick<double>({0, 1.5, 7, 1e3, infinity, NAN});
      expect_scaled(tensors, norm < 2 ? 1 : 2 / (norm + 1e-6), [&](const auto& views) {
        clip_to_norm(views, Tensor(DType::float64, {}, {norm}), 2, context);
        synchronize();
      });
    });
  });
}

TEST_P(Gradients, CountsWhatUnscalingItselfMakesNonFinite) {
  Random random(0);
  for (const auto& [dtype, largest] : {std::pair{DType::float16, 65504.0},
                                       {DType::bfloat16, 0x1.fep127},
                                       {DType::float32, 0x1.fffffep127},
                                       {DType::float64, std::numeric_limits<double>::max()}}) {
    // The first four lie on either side of what rounds to infinity in a 16-bit dtype.
    for (const double factor : {1.0002, 1.0003, 1.001, 1.003, 4.0, infinity}) {
      SCOPED_TRACE(text(dtype, " times ", factor));
      Tensor tensor(dtype, {203}, random, Tensor::Use::output);
      tensor.fill(
          [&, top = largest](int64_t) { return random.pick<double>({0, 1, top, -top, NAN}); });
      const Tensor inv_scale(DType::float32, {}, {factor});
      const Results out(1, random);
      check_and_unscale({&tensor.view(), 1}, inv_scale, {out.nans, out.infs});
      const std::pair counts(out.nans.values(), out.infs.values());
      EXPECT_EQ(counts, expected_counts({tensor}));
      EXPECT_TRUE(factor < 4 || counts.second[0] > 0);
    }
  }
}

TEST_P(Gradients, ClipsByAFactorThatFloat32CannotHold) {
  std::vector<Tensor> tensors;
  tensors.emplace_back(DType::float32, Dims{50}, Values(50, 3e38));
  tensors.emplace_back(DType::bfloat16, Dims{50}, Values(50, 3e38));
  const Tensor norm(DType::float64, {}, {3e39});
  expect_scaled(tensors, 1e-8 / 3e39, [&](const auto& views) { clip_to_norm(views, norm, 1e-8); });
}

TEST_P(Gradients, RefusesElementsThatItWouldScaleTwice) {
  const Tensor tensor(DType::float32, {4}, {2, 4, 6, 8});
  const Tensor norm(DType::float64, {}, {2 - 1e-6});
  const auto part = [&](int64_t first, int64_t stride) {
    return MutableTensorView(advanced(tensor.view().data, 4 * first), DType::float32, {2}, {stride},
                             device);
  };
  const auto clip = [&](const std::vector<MutableTensorView>& views) {
    return message_of<ValueError>([&] { clip_to_norm(views, norm, 1); });
  };
  EXPECT_EQ(clip({part(0, 1), part(2, -1)}),
            "clip_to_norm: tensors[1] must not share memory with tensors[0], got views that "
            "overlap");
  EXPECT_TRUE(clip({part(0, 0)}).starts_with("clip_to_norm: tensors[0] must have an address"));
  EXPECT_EQ(clip({part(0, 2), part(1, 2)}), "nothing was thrown");
  EXPECT_EQ(tensor.values(), (Values{1, 2, 3, 4}));
}

}  // namespace
}  // namespace tilewright::test
