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
    check_both(random, {2, 7}, 1);
    check_both(random, {40, 5}, 0);
    check_both(random, {2, 700, 19}, 1);
  });
  Random random(0);
  random.dtype = DType::float32;
  for (const int64_t length : {65537, 131076}) check_both(random, {2, length}, 1);
  check_both(random, {66000, 33}, 0);
}

/// Rows with gaps between them, which start `offset` elements after a multiple of 16 bytes.
struct PlacedRows {
  PlacedRows(DType dtype, const Dims& shape, int64_t offset, int64_t gap)
      : memory(dtype, {offset + (shape[0] * (shape[1] + gap))}),
        view(advanced(memory.view().data, offset * size_of(dtype)), dtype, shape,
             {shape[1] + gap, 1}, device),
        first(offset) {}

  void assign(const std::vector<double>& values) {
    for (int64_t i = 0; const double value : values) {
      memory.set(first + (i / view.shape[1] * view.strides[0]) + (i % view.shape[1]), value);
      ++i;
    }
  }

  /// Also checks that nothing around the rows was written.
  std::vector<double> values() const {
    std::vector<double> own;
    for (int64_t i = -first; const double value : memory.values()) {
      if (i >= 0 && i % view.strides[0] < view.shape[1]) {
        own.push_back(value);
      } else {
        EXPECT_TRUE(std::isnan(value)) << "at " << i;
      }
      ++i;
    }
    return own;
  }

  Tensor memory;
  MutableTensorView view;
  int64_t first;
};

struct Placement {
  int64_t dy;
  int64_t y;
  int64_t out;  ///< If negative, the call is in place.
  int64_t gap_of_y = 0;
};

void check_placements(DType dtype, const Dims& shape, std::initializer_list<Placement> placements) {
  SCOPED_TRACE(text(dtype, ' ', shape));
  Random random(0);
  random.layout = Layout::aligned;
  const Tensor dense_dy = normal_tensor(dtype, shape, random);
  const Tensor dense_y = normal_tensor(dtype, shape, random);
  const Tensor dense_sums(DType::float32, {shape[0]});
  const Tensor dense_out(dtype, shape);
  softmax_grad_front(dense_dy, dense_y, dense_sums);
  softmax_grad(dense_dy, dense_y, dense_out);
  EXPECT_TRUE(
      close(dense_sums.values(), reference(Result::front, dense_dy, dense_y, 1), DType::float32));
  EXPECT_TRUE(close(dense_out.values(), reference(Result::gradient, dense_dy, dense_y, 1), dtype));

  for (const Placement& at : placements) {
    SCOPED_TRACE(text("at ", at.dy, ", ", at.y, " and ", at.out));
    PlacedRows dy(dtype, shape, at.dy, 0);
    PlacedRows y(dtype, shape, at.y, at.gap_of_y);
    const PlacedRows apart(dtype, shape, std::abs(at.out), 0);
    const PlacedRows& out = at.out < 0 ? dy : apart;
    const Tensor sums(DType::float32, {shape[0]});
    dy.assign(dense_dy.values());
    y.assign(dense_y.values());
    softmax_grad_front(dy.view, y.view, sums);
    softmax_grad(dy.view, y.view, out.view);
    EXPECT_TRUE(identical(sums.values(), dense_sums.values()));
    EXPECT_TRUE(identical(out.values(), dense_out.values()));
  }
}

// Eight rows of an odd width start at every place in a vector.
TEST_P(GpuSoftmax, AlignmentChangesNoBitOfAShortRow) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const int64_t width : {63, 65, 127, 129, 255, 256, 258, 511, 771}) {
      check_placements(dtype, {8, width},
                       {{3, 3, 3}, {6, 6, -1}, {1, 0, 0}, {0, 0, 2}, {0, 0, 0, 1}});
    }
  }
}

// The widths fill a block's usual items, and need its most, and a cluster or a second pass.
TEST_P(GpuSoftmax, AlignmentChangesNoBitOfALongRow) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const int64_t packs : {2048, 2100, 4200}) {
      check_placements(dtype, {1, (packs * 16 / size_of(dtype)) - 1}, {{3, 3, -1}, {1, 2, 3}});
    }
  }
}

// Fifteen full tiles leave these few columns to a sixteenth.
TEST_P(GpuSoftmax, ATileMayBeShorterThanItsMargins) {
  for (const int64_t rest : {1, 6}) {
    check_placements(DType::float32, {1, (15 * 8192) + rest}, {{1, 1, 1}});
  }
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
