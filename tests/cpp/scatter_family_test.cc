// The reductions other than the tuned mean, their gradients, and the forms that an index can take.
#include <algorithm>

#include "ops/scatter/scatter.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(ScatterFamily);
TILEWRIGHT_CPU_SUITE(CpuScatterFamily);
TILEWRIGHT_GPU_SUITE(GpuScatterFamily, cuda::Tier::portable);

constexpr auto reals = {DType::float32, DType::float16, DType::bfloat16, DType::float64};
constexpr auto reductions = {Reduction::sum, Reduction::mean, Reduction::mul,      Reduction::min,
                             Reduction::max, Reduction::std,  Reduction::logsumexp};

enum class Form : std::uint8_t { index, plan, indptr };

/// Rows and their segments, as a plain index for the references and in some form for the kernels.
class Groups {
 public:
  Dims rows;
  int dim;
  Dims segments;
  Tensor index;

  Groups(Random& random, const Dims& outer, int64_t length, const Dims& inner, int64_t count,
         Form form)
      : rows(joined(appended(outer, length), inner)),
        dim(outer.size()),
        segments(joined(appended(outer, count), inner)),
        index(random.pick({DType::int32, DType::int64}), index_shape(random, form), random,
              Tensor::Use::output),
        form_(form) {
    const bool skewed = random.one_in(2);
    std::vector<double> targets(static_cast<std::size_t>(element_count(index)));
    for (double& target : targets) {
      target = static_cast<double>(skewed && !random.one_in(4) ? count / 2
                                                               : random.between(0, count - 1));
    }
    if (form == Form::indptr) make_pointers(random, targets, length, count);
    index.assign(targets);
    if (form != Form::plan) return;
    extra_.emplace(DType::int64, Dims{length + count + 1}, random, Tensor::Use::output);
    scatter_plan(index, count, *extra_);
  }

  static Groups any(Random& random) {
    const Dims outer = random.shape(2, 4);
    const int64_t length = random.size(70);
    const Dims inner = random.shape(2, 40);
    const int64_t count = random.between(1, 12);
    return {random, outer, length,
            inner,  count, random.pick({Form::index, Form::plan, Form::indptr})};
  }

  ScatterIndex given() const {
    if (!extra_) return {index};
    return form_ == Form::plan ? ScatterIndex{index, false, TensorView(*extra_)}
                               : ScatterIndex{*extra_, true};
  }

 private:
  Dims index_shape(Random& random, Form form) const {
    if (form == Form::plan || rows.size() == 1 || random.one_in(2)) return {rows[dim]};
    const int least = std::max(dim + 1, form == Form::indptr ? 1 : 2);
    return slice(
        rows, 0,
        form == Form::indptr ? least : static_cast<int>(random.between(least, rows.size())));
  }

  void make_pointers(Random& random, std::vector<double>& targets, int64_t length, int64_t count) {
    for (auto list = targets.begin(); list != targets.end(); list += length)
      std::sort(list, list + length);
    extra_.emplace(index.view().dtype, narrowed(index.view(), count + 1).shape, random,
                   Tensor::Use::output);
    extra_->fill([&](int64_t i) {
      const auto list = targets.begin() + (i / (count + 1) * length);
      return static_cast<double>(std::lower_bound(list, list + length, i % (count + 1)) - list);
    });
  }

  Form form_;
  std::optional<Tensor> extra_;
};

/// Few distinct values, so there are ties and zeros, and products stay in range.
Tensor values_for(Reduction reduction, DType dtype, const Dims& shape, Random& random) {
  Tensor tensor(dtype, shape, random);
  const bool whole = integers.contains(dtype);
  const double sign = dtype == DType::uint8 || dtype == DType::uint32 ? 1 : -1;
  tensor.fill([&](int64_t) -> double {
    if (reduction == Reduction::mul) {
      return random.one_in(30)
                 ? 0
                 : random.pick<double>({1, sign, whole ? 1 : 1.0078125, whole ? 1 : 0.9921875});
    }
    if (whole) return random.pick<double>({0, 1, 1, sign});
    if (!scatter::has_arg(reduction)) return 3 + random.normal();
    return random.one_in(200) ? random.pick<double>({NAN, HUGE_VAL, -HUGE_VAL})
                              : std::round(4 * random.normal());
  });
  return tensor;
}

void check_reduce(Random& random, const Groups& groups, Reduction reduction, DType dtype) {
  SCOPED_TRACE(
      text(groups.rows, " to ", groups.segments, ", reduction ", static_cast<int>(reduction)));
  const Tensor src = values_for(reduction, dtype, groups.rows, random);
  Tensor start = values_for(reduction, dtype, groups.segments, random);
  if (reduction == Reduction::std) start.fill([](int64_t) { return 2; });
  const ScatterOptions options{.include_out = random.one_in(3), .unbiased = random.one_in(2)};
  const scatter::Reduced want =
      scatter::reduce_reference(src, groups.index, start, reduction, groups.dim, options);

  std::optional<Tensor> arg;
  expect_result(
      random, dtype, groups.segments, want.values, [&](Tensor& out, const Context& context) {
        ScatterOptions own = options;
        if (options.include_out) out.assign(start.values());
        if (scatter::has_arg(reduction))
          own.arg = arg.emplace(DType::int64, groups.segments, random, Tensor::Use::output);
        scatter_reduce(src, groups.given(), out, reduction, groups.dim, own, context);
        if (arg) {
          EXPECT_TRUE(identical(arg->values(), {want.arg.begin(), want.arg.end()}));
        }
      });
  if (integers.contains(dtype) || product(groups.rows) > 4000)
    return;  // the reference is quadratic

  const Tensor grad = normal_tensor(dtype, groups.segments, random);
  const ScatterSaved saved{src,
                           options.include_out ? std::optional<TensorView>(start) : std::nullopt,
                           arg ? std::optional<TensorView>(*arg) : std::nullopt, options.unbiased};
  expect_result(random, dtype, groups.rows,
                scatter::reduce_backward_reference(grad, src, groups.index, start, reduction,
                                                   groups.dim, options),
                [&](Tensor& out, const Context& context) {
                  scatter_reduce_backward(grad, groups.given(), out, reduction, groups.dim, saved,
                                          context);
                });
}

TEST_P(ScatterFamily, ReductionsAndGradientsMatchReference) {
  for_each_seed(25, [](Random& random) {
    for (const Reduction reduction : reductions)
      check_reduce(random, Groups::any(random), reduction, random.pick(reals));
  });
}

TEST_P(ScatterFamily, IntegersMatchReference) {
  for_each_seed(70, [](Random& random) {
    const Reduction reduction = reductions.begin()[random.between(0, 4)];
    const DType dtype = random.pick(
        {DType::int8, DType::int16, DType::int32, DType::int64, DType::uint8, DType::uint32});
    check_reduce(random, Groups::any(random), reduction, dtype);
  });
}

TEST_P(ScatterFamily, LongSegmentsAndWideRowsMatchReference) {
  Random random(0);
  for (const Reduction reduction : {Reduction::sum, Reduction::max, Reduction::std}) {
    for (const Form form : {Form::plan, Form::indptr}) {
      check_reduce(random, {random, {}, 40'000, {}, 1, form}, reduction, DType::float32);
      check_reduce(random, {random, {2}, 2500, {3}, 4, form}, reduction, random.pick(reals));
    }
    check_reduce(random, {random, {}, 3, {1100}, 2, Form::index}, reduction, DType::bfloat16);
  }
}

TEST_P(ScatterFamily, DeviationsMatchReferenceAtTheEndsOfTheRange) {
  Random random(0);
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    // At the largest, a negative value less the mean overflows; the slope does, or vanishes.
    for (const auto& [size, grad_size] :
         {std::pair{3e38, 1e-6}, {1e22, 1.0}, {1e-25, 1.0}, {1e-36, 1e6}}) {
      const Groups groups(random, {}, 200, {3}, 4, Form::index);
      Tensor src(dtype, groups.rows, random);
      Tensor grad(dtype, groups.segments, random);
      src.fill([&, scale = size](int64_t) { return scale * random.pick({-1.0, 0.3, 0.9, 1.0}); });
      grad.fill([&, scale = grad_size](int64_t) { return scale * random.normal(); });
      const Reduction kind = Reduction::std;
      expect_result(random, dtype, groups.segments,
                    scatter::reduce_reference(src, groups.index, grad, kind, groups.dim, {}).values,
                    [&](Tensor& out, const Context& context) {
                      scatter_reduce(src, groups.given(), out, kind, groups.dim, {}, context);
                    });
      expect_result(
          random, dtype, groups.rows,
          scatter::reduce_backward_reference(grad, src, groups.index, grad, kind, groups.dim, {}),
          [&](Tensor& out, const Context& context) {
            scatter_reduce_backward(grad, groups.given(), out, kind, groups.dim, {src}, context);
          });
    }
  }
}

void check_softmax(Random& random, const Groups& groups) {
  const DType dtype = random.dtype ? *random.dtype : random.pick(reals);
  const ScatterSoftmax kind{groups.segments[groups.dim], random.one_in(2)};
  Tensor src(dtype, groups.rows, random);
  const double spread = random.pick({1, 30});
  src.fill([&](int64_t) { return 100 + (spread * random.normal()); });
  Array<Sum> want = scatter::softmax_reference(src, groups.index, kind, groups.dim);
  for (int64_t i = 0; i < want.size(); ++i)
    want[i].magnitude += 0x1p-120;  // subnormals round twice
  Tensor result(dtype, groups.rows);
  expect_result(random, dtype, groups.rows, want, [&](Tensor& out, const Context& context) {
    scatter_softmax(src, groups.given(), out, kind, groups.dim, context);
    result.assign(out.values());
  });

  const Tensor grad = normal_tensor(dtype, groups.rows, random);
  want = scatter::softmax_backward_reference(grad, result, groups.index, kind, groups.dim);
  for (int64_t i = 0; i < want.size(); ++i) want[i].magnitude += 0x1p-120;
  expect_result(random, dtype, groups.rows, want, [&](Tensor& out, const Context& context) {
    scatter_softmax_backward(grad, result, groups.given(), out, kind, groups.dim, context);
  });
}

TEST_P(ScatterFamily, SoftmaxAndItsGradientMatchReference) {
  for_each_seed(50, [](Random& random) { check_softmax(random, Groups::any(random)); });
}

// A lane takes 16 bytes of these rows. The widest needs two tiles in float32.
TEST_P(GpuScatterFamily, AlignedRowsMatchReference) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    Random random(0);
    random.layout = Layout::aligned;
    random.dtype = dtype;
    for (const Reduction reduction : reductions) {
      check_reduce(random, {random, {2}, 37, {24}, 5, Form::plan}, reduction, dtype);
    }
    check_reduce(random, {random, {}, 700, {8}, 2, Form::index}, Reduction::min, dtype);
    check_reduce(random, {random, {}, 5, {136}, 3, Form::indptr}, Reduction::std, dtype);
    for (int turn = 0; turn < 3; ++turn)
      check_softmax(random, {random, {2}, 21, {16}, 4, Form::plan});
  }
}

// Values that cancel across sixty binades make even a float64 sum show its order in float32. The
// sum that the backward pass of log_softmax subtracts is such a one.
TEST_P(GpuScatterFamily, AlignmentChangesNoBit) {
  const auto gradient = [](Layout layout, DType dtype, const Dims& shape) {
    Random random(0);
    random.layout = layout;
    Tensor index(DType::int64, {shape[0]});
    index.fill([&](int64_t row) { return row < 24 ? 0 : 1; });
    Tensor grad(dtype, shape, random);
    grad.fill([&](int64_t i) {
      const int64_t row = i / shape[1];
      return row % 3 == 2 ? random.normal() : row % 3 == 0 ? 0x1p60 : -0x1p60;
    });
    Tensor result(dtype, shape, random);
    result.fill([](int64_t) { return 0; });
    const Tensor out(dtype, shape, random, Tensor::Use::output);
    scatter_softmax_backward(grad, result, {index}, out, {2, true}, 0);
    return out.values();
  };
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const Dims& shape : {Dims{300, 8}, Dims{300, 16}, Dims{300, 40}}) {
      EXPECT_TRUE(identical(gradient(Layout::aligned, dtype, shape),
                            gradient(Layout::shifted, dtype, shape)));
    }
  }
}

/// Checks every operator on groups that `draw` makes.
template <class Draw>
void check_all(int seeds, const Draw& draw) {
  for_each_seed(seeds, [&](Random& random) {
    for (const Reduction reduction : reductions)
      check_reduce(random, draw(random), reduction, random.pick(reals));
    check_reduce(random, draw(random), reductions.begin()[random.between(0, 4)],
                 random.pick({DType::int16, DType::int64}));
    check_softmax(random, draw(random));
  });
}

TEST_P(CpuScatterFamily, SparseIndicesMatchReference) {
  check_all(3, [](Random& random) {
    const Dims outer = random.shape(1, 12);
    const int64_t length = random.between(0, 6);
    const Dims inner = random.shape(2, 6);
    const int64_t count = random.between(120, 200);
    return Groups(random, outer, length, inner, count, random.pick({Form::index, Form::plan}));
  });
}

TEST_P(CpuScatterFamily, ShortBatchesMatchReference) {
  check_all(3, [](Random& random) {
    // The batches of a block, and the rows and the segments of a tile, all come out uneven.
    const auto [batches, length, width, count] = random.pick<scatter::Shape>({{601, 3, 1, 2},
                                                                              {401, 4, 1, 7},
                                                                              {70, 5, 3, 4},
                                                                              {8, 1, 32, 3},
                                                                              {9, 1100, 1, 5},
                                                                              {8, 200, 1, 1100}});
    return Groups(random, {batches}, length, {width}, count,
                  random.pick({Form::index, Form::index, Form::indptr}));
  });
}

// The gaps are longer than a part of the CPU's plan and a leaf of the GPU's.
TEST_P(ScatterFamily, AnIndptrMayLeaveRowsOut) {
  for (const int64_t lists : {1, 2}) {
    const Tensor indptr(DType::int32, {lists, 4}, {2100, 2102, 2102, 3500, 2100, 2102, 2102, 3500});
    Tensor src(DType::float32, {lists, 6000});
    src.fill([](int64_t i) { return i % 6000 >= 2100 && i % 6000 < 3500 ? 2 : NAN; });
    const ScatterIndex runs{indptr, true};
    const Tensor sums(DType::float32, {lists, 3});
    const Tensor rows(DType::float32, {lists, 6000});
    const Tensor shares(DType::float32, {lists, 6000});
    scatter_reduce(src, runs, sums, Reduction::sum);
    gather_segments(sums, runs, rows);
    scatter_softmax(src, runs, shares, {3});
    EXPECT_EQ(sums.values().back(), 2796);
    const std::vector<double> spread = rows.values();
    const std::vector<double> softmax = shares.values();
    for (std::size_t i = 0; i < spread.size(); ++i) {
      const std::size_t row = i % 6000;
      const double count = row < 2100 || row >= 3500 ? 0 : row < 2102 ? 2 : 1398;
      ASSERT_EQ(spread[i], 2 * count) << i;
      ASSERT_NEAR(softmax[i], count > 0 ? 1 / count : 0, 1e-7) << i;
    }
  }
}

TEST_P(CpuScatterFamily, AnIndptrMayLeaveRowsOutOfShortBatches) {
  for (const int64_t lists : {1, 9}) {
    Tensor indptr(DType::int32, {lists, 3});
    indptr.fill([](int64_t i) { return std::array{1.0, 3.0, 4.0}.at(i % 3); });
    Tensor src(DType::float32, {9, 5});
    src.fill([](int64_t i) { return i % 5 == 0 || i % 5 == 4 ? NAN : 2; });
    const Tensor means(DType::float32, {9, 2});
    const Tensor rows(DType::float32, {9, 5});
    const Tensor shares(DType::float32, {9, 5});
    scatter_reduce(src, {indptr, true}, means, Reduction::mean);
    gather_segments(means, {indptr, true}, rows);
    scatter_softmax(src, {indptr, true}, shares, {2});
    for (std::size_t i = 0; i < 45; ++i) {
      ASSERT_EQ(rows.values()[i], (std::array{0, 2, 2, 2, 0}.at(i % 5))) << i;
      ASSERT_EQ(shares.values()[i], (std::array{0.0, 0.5, 0.5, 1.0, 0.0}.at(i % 5))) << i;
    }
  }
}

TEST_P(ScatterFamily, GatherMovesUnitsOfEverySize) {
  Random random(0);
  for (const int64_t width : {1, 2, 4, 8, 16, 80}) {
    Tensor src(DType::uint8, {5, width});
    Tensor index(DType::int64, {40});
    src.fill([&](int64_t) { return static_cast<double>(random.between(0, 254)); });
    index.fill([&](int64_t) { return static_cast<double>(random.between(0, 4)); });
    const Array<double> values = to_doubles(src);
    const Array<double> targets = to_doubles(index);
    for_each_schedule(random, [&](const Context& context) {
      const Tensor out(DType::uint8, {40, width});
      gather_segments(src, {index}, out, 0, context);
      int64_t i = 0;
      for (const double value : out.values()) {
        ASSERT_EQ(value, values[(static_cast<int64_t>(targets[i / width]) * width) + (i % width)]);
        ++i;
      }
    });
  }
}

TEST_P(ScatterFamily, ABadEntryIsNamed) {
  const Tensor src(DType::float64, {2, 4}, std::vector(8, 1.0));
  const Tensor out(DType::float64, {2, 2}, std::vector(4, 1.0));
  const auto complaint = [&](const Tensor& index, bool is_indptr, bool gathers) {
    return message_of<IndexError>([&] {
      gathers ? gather_segments(out, {index, is_indptr}, src)
              : scatter_reduce(src, {index, is_indptr}, out, Reduction::max);
      synchronize();
    });
  };
  EXPECT_EQ(complaint({DType::int32, {2, 3}, {0, 2, 4, 0, 3, 1}}, true, false),
            "scatter_reduce: indptr[1, 2] must be in [3, 5), got 1");
  EXPECT_EQ(complaint({DType::int64, {3}, {0, 2, 5}}, true, true),
            "gather_segments: indptr[2] must be in [2, 5), got 5");
  EXPECT_EQ(complaint({DType::int64, {3}, {-1, 2, 4}}, true, false),
            "scatter_reduce: indptr[0] must be in [0, 5), got -1");
  EXPECT_EQ(complaint({DType::int64, {4}, {0, 1, 2, 0}}, false, true),
            "gather_segments: index[2] must be in [0, 2), got 2");
}

}  // namespace
}  // namespace tilewright::test
