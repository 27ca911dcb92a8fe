// Tests non_finite_check against its reference, and with a bad value at every position.
#include "tilewright/finite.h"

#include <limits>

#include "ops/finite/non_finite_check.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Finite);

constexpr auto dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::float64};
constexpr double infinity = std::numeric_limits<double>::infinity();

double flag_of(const std::vector<TensorView>& tensors, const Context& context = {}) {
  const Tensor out(DType::float32, {1});
  non_finite_check(tensors, out, context);
  return out.values()[0];
}

double largest_finite(DType dtype) {
  if (dtype == DType::float64) return std::numeric_limits<double>::max();
  const double top = dtype == DType::float16 ? 0x1p15 : 0x1p127;
  return (2 * top) - last_place(dtype, top);
}

// The gaps of these tensors hold NaN, so reading one shows.
TEST_P(Finite, MatchesReferenceOnRandomLists) {
  for_each_seed(150, [](Random& random) {
    std::vector<Tensor> tensors;
    for (int64_t left = random.between(0, 5); left > 0; --left) {
      tensors.push_back(normal_tensor(random.pick(dtypes), random.shape(3, 3000), random));
    }
    const std::vector<TensorView> views(tensors.begin(), tensors.end());
    for_each_schedule(random,
                      [&](const Context& context) { EXPECT_EQ(flag_of(views, context), 0); });
    if (tensors.empty()) return;

    Tensor& victim = tensors[static_cast<std::size_t>(random.between(0, std::ssize(tensors) - 1))];
    const int64_t count = element_count(victim);
    if (count > 0)
      victim.set(random.between(0, count - 1), random.pick<double>({NAN, infinity, -infinity}));
    EXPECT_EQ(finite::reference(views), count > 0);
    for_each_schedule(random, [&](const Context& context) {
      EXPECT_EQ(flag_of(views, context), count > 0 ? 1 : 0);
    });
  });
}

TEST_P(Finite, SeesEveryPartOfALongList) {
  Tensor values(DType::float16, {2300, 3}, std::vector(6900, 1.0));
  std::vector<TensorView> rows;
  rows.reserve(2300);
  for (int64_t row = 0; row < 2300; ++row) {
    rows.emplace_back(advanced(values.view().data, 6 * row), DType::float16, Dims{3}, device);
  }
  EXPECT_EQ(flag_of(rows), 0);
  for (const int64_t row : {0, 250, 2039, 2040, 2299}) {
    values.set((3 * row) + 2, NAN);
    EXPECT_EQ(flag_of(rows), 1) << row;
    values.set((3 * row) + 2, 1);
  }
}

TEST_P(Finite, SeesEveryPositionAndPassesTheLargestFiniteValues) {
  for (const DType dtype : dtypes) {
    for (const int64_t length : {1, 31, 200, 9001}) {
      Tensor tensor(dtype, {length});
      tensor.fill([&](int64_t i) { return largest_finite(dtype) * (i % 2 == 0 ? 1 : -1); });
      ASSERT_EQ(flag_of({tensor}), 0);
      for (int64_t i = length - 1; i >= 0; i -= length > 200 && i < length - 200 ? 29 : 1) {
        tensor.set(i, infinity);
        ASSERT_EQ(flag_of({tensor}), 1) << text(dtype, " at ", i, " of ", length);
        tensor.set(i, largest_finite(dtype));
      }
    }
  }
}

}  // namespace
}  // namespace tilewright::test
