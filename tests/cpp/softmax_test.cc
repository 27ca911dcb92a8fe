// Tests softmax_grad_front and softmax_grad against their references.
#include "tilewright/softmax.h"

#include "ops/softmax/softmax_grad.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

using softmax::Result;
TILEWRIGHT_KERNEL_SUITE(Softmax, cuda::Tier::hopper);
TILEWRIGHT_GPU_SUITE(GpuSoftmax, cuda::Tier::portable, cuda::Tier::hopper);

void check_both(Random& random, const Dims& shape, int dim) {
  SCOPED_TRACE(text(shape, " along ", dim));
  const DType dtype = random.float_dtype();
  const Tensor dy = normal_tensor(dtype, shape, random);
  Tensor y = normal_tensor(dtype, shape, random);
  if (product(shape) > 0 && random.one_in(8)) y.set(random.between(0, product(shape) - 1), NAN);

  expect_result(
      random, DType::float32, without(shape, dim), reference(Result::front, dy, y, dim),
      [&](Tensor& out, const Context& context) { softmax_grad_front(dy, y, out, dim, context); });
  expect_result(random, dtype, shape, reference(Result::gradient, dy, y, dim),
                [&](Tensor& out, const Context& context) {
                  const bool in_place = random.one_in(3);
                  if (in_place) out.assign(dy.values());
                  softmax_grad(in_place ? out : dy, y, out, dim - shape.size(), context);
                });
}

TEST_P(Softmax, MatchesReferenceAlongRows) {
  for_each_seed(80, [](Random& random) {
    const Dims rows = random.shape(3, 70);
    check_both(random, appended(rows, random.size(6000 / std::max<int64_t>(product(rows), 4))),
               rows.size());
  });
}

TEST_P(Softmax, MatchesReferenceOnAttentionHeads) {
  for_each_seed(6, [](Random& random) {
    for (const int64_t width : {64, 128}) check_both(random, {2, 9, 5, width}, 3);
  });
}

TEST_P(Softmax, MatchesReferenceAlongAnyAxis) {
  for_each_seed(60, [](Random& random) {
    const Dims outer = random.shape(2, 5);
    check_both(random, joined(appended(outer, random.size(20)), random.shape(2, 150)),
               outer.size());
  });
}

TEST_P(Softmax, MatchesReferenceDownNarrowColumns) {
  for_each_seed(20, [](Random& random) {
    const int64_t width = random.size(70) + 1;
    check_both(random, {random.between(1, 2), 16 + random.size(3000 / width), width}, 1);
  });
}

TEST_P(Softmax, MatchesReferenceOnLongRowsAndWideStrips) {
  for_each_seed(6, [](Random& random) {
    check_both(random, {random.between(1, 3), random.between(2049, 30000)}, 1);
    check_both(random, {random.between(9, 20), random.between(513, 2600)}, 1);
    check_both(random, {random.between(2, 9), random.between(1025, 2500)}, 0);
  });
}

// Widths for few items a thread, more, and a full block; then for a cluster, and past the largest.
TEST_P(GpuSoftmax, EveryKernelMatchesReference) {
  for_each_dtype_and_alignment([](Random& random) {
    for (const int64_t packs : {3, 300, 2100, 4200}) {
      check_both(random, {2, packs * 16 / size_of(random.float_dtype())}, 1);
    }
    for (const int64_t odd : {7, 601, 8201}) check_both(random, {2, odd}, 1);
    check_both(random, {40, 5}, 0);
    check_both(random, {2, 700, 19}, 1);
  });
  Random random(0);
  random.dtype = DType::float32;
  for (const int64_t length : {65537, 131076}) check_both(random, {2, length}, 1);
  check_both(random, {66000, 33}, 0);
}

// One float32 running sum misses this bound on most such inputs.
TEST_P(Softmax, FrontMeetsUpstreamToleranceWithoutSlack) {
  Random random(0);
  Tensor dy(DType::float32, {960, 960});
  Tensor y(DType::float32, {960, 960});
  for (Tensor* input : {&dy, &y}) {
    input->fill([&](int64_t) {
      return static_cast<double>(random.between(-(1 << 24), 1 << 24)) * 0x1p-24;
    });
  }
  const Tensor z(DType::float32, {960});
  softmax_grad_front(dy, y, z);
  const std::vector<double> got = z.values();
  const Array<Sum> want = reference(Result::front, dy, y, -1);
  for (int64_t row = 0; row < want.size(); ++row) {
    ASSERT_NEAR(got[static_cast<std::size_t>(row)], want[row].value,
                1e-5 * std::max(1.0, std::abs(want[row].value)));
  }
}

}  // namespace
}  // namespace tilewright::test
