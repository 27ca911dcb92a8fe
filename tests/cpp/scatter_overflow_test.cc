// Means and sums that their dtype can hold, though the partial sums on the way cannot.
#include <algorithm>
#include <cstring>
#include <limits>

#include "ops/scatter/scatter.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(ScatterOverflow);

using Values = std::vector<double>;

struct Problem {
  int64_t rows;
  int64_t width;
  int64_t segments;
  bool is_sorted;
};

/// These reach one table and several, a sorted index, and a GPU's leaves and branches.
constexpr Problem problems[] = {
    {2, 1, 1, false},        {40, 3, 9, false},    {300, 40, 4, false},     {9000, 4, 3, false},
    {17'000, 16, 600, true}, {35'000, 1, 1, true}, {120, 1030, 1100, false}};

/// Most rows go to the first few segments.
Tensor index_for(const Problem& problem, Random& random) {
  Values targets(static_cast<std::size_t>(problem.rows));
  for (double& target : targets) {
    const int64_t choices =
        random.one_in(3) ? problem.segments : std::min<int64_t>(problem.segments, 3);
    target = static_cast<double>(random.between(0, choices - 1));
  }
  if (problem.is_sorted) std::ranges::sort(targets);
  return {DType::int32, {problem.rows}, targets};
}

/// The reference adds doubles, so it gets the values at a size whose sums fit.
Array<Sum> reference_mean(const Tensor& src, const Tensor& index, const Tensor& start,
                          const ScatterOptions& options) {
  const auto shrunk = [](const Tensor& tensor) {
    Values values = tensor.values();
    for (double& value : values) value *= 0x1p-64;
    return Tensor(DType::float64, tensor.view().shape, values);
  };
  Array<Sum> means =
      scatter::reduce_reference(shrunk(src), index, shrunk(start), Reduction::mean, 0, options)
          .values;
  for (int64_t i = 0; i < means.size(); ++i) means[i] = means[i].times(0x1p64);
  return means;
}

constexpr std::pair<DType, double> largest_floats[] = {
    {DType::float32, std::numeric_limits<float>::max()},
    {DType::bfloat16, 0x1.fep127},
    {DType::float16, 65504},
    {DType::float64, std::numeric_limits<double>::max()}};

TEST_P(ScatterOverflow, MeansOfHugeFloatsMatchReference) {
  Random random(0);
  for (const auto& [dtype, largest] : largest_floats) {
    for (const Problem& problem : problems) {
      // One dtype is enough for the largest result, which is slow to check.
      if (problem.width > 1000 && dtype != DType::float32) continue;
      const Tensor index = index_for(problem, random);
      Tensor src(dtype, {problem.rows, problem.width});
      // Tiny columns lie between the huge ones, and must not lose their precision.
      src.fill([&, top = largest](int64_t i) {
        if (i % problem.width % 3 == 1) return 1e-30 * random.normal();
        return top * random.pick({-0.45, -0.45, -0.3, 0.0, 0.4});
      });
      if (problem.width > 2) src.set(2, random.pick<double>({HUGE_VAL, NAN}));
      const Dims shape{problem.segments, problem.width};
      Tensor start(dtype, shape);
      start.fill([&, top = largest](int64_t i) { return i % problem.width == 0 ? -top / 2 : 0; });
      const ScatterOptions options{.include_out = random.one_in(2)};
      expect_result(random, dtype, shape, reference_mean(src, index, start, options),
                    [&](Tensor& out, const Context& context) {
                      if (options.include_out) out.assign(start.values());
                      scatter_mean(src, index, out, 0, options, context);
                    });
    }
  }
}

TEST_P(ScatterOverflow, TheMeanOfTheLowestFloatIsThatFloat) {
  for (const auto& [dtype, largest] : largest_floats) {
    const Tensor lowest(dtype, {}, {-largest});
    const Tensor zero(DType::int32, {}, {0});
    for (const Dims& shape : {Dims{2, 1}, Dims{7, 4}, Dims{1001, 20}, Dims{17'001, 16}}) {
      for (const bool deterministic : {true, false}) {
        // Atomics make one running float32 sum, which rounds at each step.
        const double steps = deterministic || !on_gpu() ? 1 : static_cast<double>(shape[0]);
        const Tensor out(dtype, {1, shape[1]});
        scatter_mean(broadcast(lowest, shape), broadcast(zero, {shape[0]}), out, 0,
                     {.deterministic = deterministic});
        for (const double mean : out.values()) {
          EXPECT_NEAR(mean / largest, -1, steps * (dtype == DType::float64 ? 0x1p-52 : 0x1p-23))
              << text(dtype, ' ', shape);
        }
      }
    }
  }
}

TEST_P(ScatterOverflow, HugeTermsCancelAndOnlyASumBeyondTheDtypeIsInfinite) {
  for (const auto& [dtype, top] : largest_floats) {
    const Tensor src(dtype, {9}, {top, top, -top, -top, top, top, top, -top / 2, 3});
    const Tensor index(DType::int32, {9}, {0, 0, 0, 0, 0, 1, 1, 1, 2});
    for (const bool deterministic : {true, false}) {
      const Tensor out(dtype, {3});
      scatter_reduce(src, {index}, out, Reduction::sum, 0, {.deterministic = deterministic});
      const Values sums = out.values();
      EXPECT_NEAR(sums[0] / top, 1, 0x1p-21) << dtype;
      EXPECT_EQ(Values(sums.begin() + 1, sums.end()), (Values{HUGE_VAL, 3})) << dtype;
    }
  }
}

/// A double cannot carry an int64, so these go around `Tensor`'s own accessors.
std::vector<int64_t> integers_in(const Tensor& tensor) {
  std::vector<int64_t> values(tensor.values().size());  // which waits for a GPU
  std::memcpy(values.data(), tensor.view().data, values.size() * sizeof(int64_t));
  return values;
}

Tensor tensor_of(const std::vector<int64_t>& values, const Dims& shape) {
  Tensor tensor(DType::int64, shape);
  std::memcpy(tensor.view().data, values.data(), values.size() * sizeof(int64_t));
  return tensor;
}

TEST_P(ScatterOverflow, MeansOfHugeIntegersAreExact) {
  __extension__ using Wide = __int128;
  Random random(0);
  for (const Problem& problem : problems) {
    const Tensor index = index_for(problem, random);
    const auto width = static_cast<std::size_t>(problem.width);
    const auto segments = static_cast<std::size_t>(problem.segments);
    const bool include_out = random.one_in(2);
    std::vector<int64_t> start(segments * width);
    for (int64_t& value : start) value = include_out ? random.between(-(1LL << 60), 1LL << 60) : 0;

    std::vector<int64_t> values;
    std::vector<Wide> sums(start.begin(), start.end());
    std::vector<int64_t> counts(segments);
    for (const double target : index.values()) {
      const auto segment = static_cast<std::size_t>(target);
      ++counts[segment];
      for (std::size_t col = 0; col < width; ++col) {
        const int64_t near_top = INT64_MAX - random.between(0, 1000);
        const int64_t value = random.one_in(8) ? -(near_top >> random.between(0, 60)) : near_top;
        sums[(segment * width) + col] +=
            values.emplace_back((segment + col) % 2 == 0 ? value : ~value);
      }
    }
    std::vector<int64_t> want;
    for (const Wide sum : sums) {
      const int64_t count = std::max<int64_t>(counts[want.size() / width], 1);
      want.push_back(static_cast<int64_t>((sum / count) - (sum % count < 0 ? 1 : 0)));
    }
    const Tensor src = tensor_of(values, {problem.rows, problem.width});
    for_each_schedule(random, [&](const Context& context) {
      const Dims shape{problem.segments, problem.width};
      const Tensor out = include_out ? tensor_of(start, shape) : Tensor(DType::int64, shape);
      scatter_mean(src, index, out, 0, {.include_out = include_out}, context);
      EXPECT_EQ(integers_in(out), want) << text(problem.rows, " rows");
    });
  }
}

}  // namespace
}  // namespace tilewright::test
