// Tests the backward passes of softmax_grad, mhc_post and mx_matmul against their references.
#include "ops/mhc/post/post_backward.h"
#include "ops/mx/matmul/matmul_backward.h"
#include "ops/softmax/softmax_grad_backward.h"
#include "support/packed.h"
#include "support/results.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(SoftmaxBackward);
TILEWRIGHT_KERNEL_SUITE(MhcBackward);
TILEWRIGHT_KERNEL_SUITE(MatmulBackward);

Tensor now_and_then_with_nan(Tensor tensor, Random& random) {
  const int64_t count = element_count(tensor);
  if (count > 0 && random.one_in(6)) tensor.set(random.between(0, count - 1), NAN);
  return tensor;
}

void check_softmax(Random& random, const Dims& shape, int axis) {
  using softmax::Result;
  const DType dtype = random.float_dtype();
  const Tensor dy = normal_tensor(dtype, shape, random);
  const Tensor y = now_and_then_with_nan(normal_tensor(dtype, shape, random), random);
  const int dim = random.one_in(2) ? axis : axis - shape.size();
  for (const Result result : {Result::front, Result::gradient}) {
    const bool front = result == Result::front;
    const Tensor grad = front ? normal_tensor(DType::float32, without(shape, axis), random)
                              : normal_tensor(dtype, shape, random);
    const auto want = softmax::backward_reference({result, grad, dy, y, dim});
    expect_results(random, {{dtype, shape, want.dy}, {dtype, shape, want.y}},
                   [&](const std::vector<Tensor>& out, const Context& context) {
                     (front ? softmax_grad_front_backward : softmax_grad_backward)(
                         grad, dy, y, {out[0], out[1]}, dim, context);
                   });
  }
}

TEST_P(SoftmaxBackward, MatchesReferenceAlongAnyAxis) {
  for_each_seed(40, [](Random& random) {
    const Dims shape = appended(random.shape(3, 12), random.size(100));
    check_softmax(random, shape, static_cast<int>(random.between(0, shape.size() - 1)));
  });
  for_each_dtype_and_alignment([](Random& random) {
    for (const int axis : {0, 1}) check_softmax(random, {3, 160}, axis);
    // A GPU peels these rows, and they start at every place in a vector.
    for (const int axis : {0, 1}) check_softmax(random, {8, 131}, axis);
  });
}

void check_mhc(Random& random, const Dims& tokens, int64_t n, int64_t width, bool identity) {
  const DType dtype = random.float_dtype();
  const Dims shape = joined(tokens, {n, width});
  const Tensor grad = now_and_then_with_nan(normal_tensor(dtype, shape, random), random);
  const Tensor x = normal_tensor(dtype, shape, random);
  const Tensor mixing = normal_tensor(DType::float32, joined(tokens, {n, n}), random);
  const auto h_res = identity ? std::nullopt : std::optional<TensorView>(mixing);
  const Tensor h_out = normal_tensor(dtype, appended(tokens, width), random);
  const Tensor h_post = normal_tensor(DType::float32, appended(tokens, n), random);

  const auto want = mhc::backward_reference(grad, {x, h_res, h_out, h_post});
  std::vector<Wanted> gradients{{dtype, shape, want.x},
                                {dtype, h_out.view().shape, want.h_out},
                                {DType::float32, h_post.view().shape, want.h_post}};
  if (h_res) gradients.push_back({DType::float32, h_res->shape, want.h_res});
  expect_results(random, gradients, [&](const std::vector<Tensor>& out, const Context& context) {
    const auto out_h_res = identity ? std::nullopt : std::optional(out[3].view());
    mhc_post_backward(grad, x, h_res, h_out, h_post, {out[0], out_h_res, out[1], out[2]}, context);
  });
}

TEST_P(MhcBackward, MatchesReference) {
  for_each_seed(50, [](Random& random) {
    const Dims tokens = random.shape(2, 6);
    const int64_t n = random.one_in(3) ? 4 : random.size(9);
    const int64_t width = random.size(1200 / std::max<int64_t>(product(tokens), 2));
    check_mhc(random, tokens, n, width, /*identity=*/random.one_in(4));
  });
}

TEST_P(MhcBackward, MatchesReferenceOnEveryKernel) {
  for_each_dtype_and_alignment([](Random& random) {
    for (int64_t n = 1; n <= 9; ++n) check_mhc(random, {2}, n, 64, /*identity=*/false);
    for (const int64_t n : {1, 5, 8, 9}) check_mhc(random, {2}, n, 64, /*identity=*/true);
    check_mhc(random, {2}, 4, 37, /*identity=*/true);
    check_mhc(random, {1}, 4, 1120, /*identity=*/false);  // in pieces
  });
}

// With many tokens, a CPU's worker takes several strips and a GPU's thread several packs.
TEST_P(MhcBackward, MatchesReferenceWhereTokensAreMany) {
  Random random(0);
  random.layout = Layout::aligned;
  random.dtype = DType::float32;
  if (!on_gpu()) return check_mhc(random, {256}, 1, 1030, /*identity=*/false);
  check_mhc(random, {256}, 1, 259, /*identity=*/false);
  for (const bool identity : {false, true}) check_mhc(random, {256}, 1, 1028, identity);
}

// On a GPU, aligned tensors take the kernels that hold the streams, and shifted ones do not.
TEST_P(MhcBackward, AlignmentChangesNoBit) {
  const auto gradients = [](Layout layout, int64_t n, bool identity) {
    Random random(0);
    random.layout = layout;
    const auto tensor = [&](DType dtype, const Dims& shape) {
      return normal_tensor(dtype, shape, random);
    };
    const auto operands = [&] {
      return std::array{tensor(DType::bfloat16, {n, 1040}), tensor(DType::float32, {n, n}),
                        tensor(DType::bfloat16, {1040}), tensor(DType::float32, {n})};
    };
    const Tensor grad = tensor(DType::bfloat16, {n, 1040});
    const auto in = operands();
    const auto out = operands();
    mhc_post_backward(
        grad, in[0], identity ? std::nullopt : std::optional<TensorView>(in[1]), in[2], in[3],
        {out[0], identity ? std::nullopt : std::optional(out[1].view()), out[2], out[3]});
    return std::array{out[0].values(), out[1].values(), out[2].values(), out[3].values()};
  };
  for (const int64_t n : {2, 8}) {
    for (const bool identity : {false, true}) {
      EXPECT_TRUE(gradients(Layout::aligned, n, identity) ==
                  gradients(Layout::shifted, n, identity));
    }
  }
}

TEST_P(MhcBackward, GivesZeroForAnEmptySum) {
  for_each_seed(4, [](Random& random) {
    check_mhc(random, {3}, 0, 9, /*identity=*/random.one_in(2));
    check_mhc(random, {3}, 4, 0, /*identity=*/random.one_in(2));
  });
}

void check_matmul(Random& random, const Dims& rows, int64_t n, int64_t k) {
  const MXFormat format = random.pick(all_formats);
  k = allowed_length_from(format, k);
  SCOPED_TRACE(text(rows, " x ", n, " x ", k, ", ", mx::name_of(format)));
  Packed b = random_packed(format, {n}, k, random);
  now_and_then_a_nan_scale(b, random, 6);
  const Tensor grad =
      now_and_then_with_nan(normal_tensor(random.float_dtype(), appended(rows, n), random), random);

  auto want = mx::backward_reference(grad, b.view);
  // Tensor cores truncate, and so may lose a last place of the sum at each step of 16 along N.
  const double slack = on_gpu() ? 2 + (static_cast<double>(n) / 64) : 2;
  for (int64_t i = 0; i < want.a.size(); ++i) want.a[i].magnitude *= slack;
  expect_results(
      random,
      {{random.float_dtype(), appended(rows, k), want.a}, {random.float_dtype(), {n}, want.bias}},
      [&](const std::vector<Tensor>& out, const Context& context) {
        if (random.one_in(2))
          return mx_matmul_backward(grad, b.view, {out[0].view(), out[1].view()}, context);
        mx_matmul_backward(grad, b.view, {.a = out[0].view()}, context);
        mx_matmul_backward(grad, b.view, {.bias = out[1].view()}, context);
      });
}

TEST_P(MatmulBackward, MatchesReference) {
  for_each_seed(40, [](Random& random) {
    check_matmul(random, random.shape(2, 24), random.size(60), random.size(100));
  });
}

TEST_P(MatmulBackward, MatchesReferenceAcrossTiles) {
  for_each_dtype_and_alignment([](Random& random) {
    check_matmul(random, {random.between(193, 210)}, 5, 9);
    check_matmul(random, {3}, random.between(513, 540), 9);
    check_matmul(random, {7}, 33, random.between(257, 300));
    check_matmul(random, {random.between(257, 290)}, 2, 3);
    check_matmul(random, {random.between(17, 50)}, 3, random.between(513, 540));
  });
}

// A GPU splits a float32 gradient into bfloat16 terms, of which the later ones are zero here.
TEST_P(MatmulBackward, KeepsInfinities) {
  constexpr double inf = std::numeric_limits<double>::infinity();
  const Tensor data(DType::uint8, {1, 2}, {0x7c, 0x3c});  // Inf and 1
  const Tensor scale(DType::uint8, {1, 1}, {127});
  const Tensor grad(DType::float32, {2, 1}, {2, -inf});
  const Tensor out(DType::float32, {2, 2});
  mx_matmul_backward(grad, {data, scale, MXFormat::e5m2}, {.a = out.view()});
  EXPECT_TRUE(identical(out.values(), {inf, 2, -inf, -inf}));
}

TEST(BackwardErrors, NameTheArgument) {
  const auto floats_of = [](const Dims& shape) { return Tensor(DType::float32, shape); };
  const Tensor x = floats_of({2, 3});
  const Tensor out = floats_of({2, 3});
  const Tensor two = floats_of({2});
  const Tensor three = floats_of({3});
  const Tensor out_two = floats_of({2});
  const Tensor mixing = floats_of({2, 2});
  const Tensor bytes(DType::uint8, {2, 1});
  const MXTensor b{bytes, bytes, MXFormat::e4m3};

  EXPECT_EQ(message_of<ValueError>([&] { softmax_grad_front_backward(three, x, x, {out, out}); }),
            "softmax_grad_front_backward: grad must have shape [2] to match dy [2, 3], got [3]");
  EXPECT_EQ(
      message_of<ValueError>([&] { softmax_grad_backward(x, x, x, {out, out}); }),
      "softmax_grad_backward: out.y must not share memory with out.dy, got views that overlap");
  EXPECT_EQ(message_of<ValueError>(
                [&] { mhc_post_backward(x, x, mixing, three, two, {out, {}, three, two}); }),
            "mhc_post_backward: out.h_res must be given exactly if h_res is, got only h_res");
  EXPECT_EQ(
      message_of<ValueError>(
          [&] { mhc_post_backward(x, x, {}, three, two, {out, {}, three, out_two}); }),
      "mhc_post_backward: out.h_out must not share memory with h_out, got views that overlap");
  EXPECT_EQ(message_of<ValueError>([&] { mx_matmul_backward(x, b, {}); }),
            "mx_matmul_backward: b must have shape [3, K] to match grad [2, 3], got [2, 1]");
  EXPECT_EQ(message_of<ValueError>([&] { mx_matmul_backward(two, b, {.a = three.view()}); }),
            "mx_matmul_backward: out.a must have shape [1], got [3]");
}

}  // namespace
}  // namespace tilewright::test
