// Tests mhc_post against its reference.
#include "tilewright/mhc.h"

#include "ops/mhc/post/post.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_KERNEL_SUITE(Mhc);

void check_post(Random& random, const Dims& tokens, int64_t n, int64_t width, bool identity) {
  const DType dtype = random.float_dtype();
  const Dims shape = joined(tokens, {n, width});
  Tensor x = normal_tensor(dtype, shape, random);
  if (product(shape) > 0 && random.one_in(4)) x.set(random.between(0, product(shape) - 1), NAN);
  const Tensor mixing = normal_tensor(DType::float32, joined(tokens, {n, n}), random);
  const auto h_res = identity ? std::nullopt : std::optional<TensorView>(mixing);
  const Tensor h_out = normal_tensor(dtype, appended(tokens, width), random);
  const Tensor h_post = normal_tensor(DType::float32, appended(tokens, n), random);

  expect_result(random, dtype, shape, mhc::reference({x, h_res, h_out, h_post}),
                [&](Tensor& out, const Context& context) {
                  const bool in_place = random.one_in(3);
                  if (in_place) out.assign(x.values());
                  mhc_post(in_place ? out : x, h_res, h_out, h_post, out, context);
                });
}

TEST_P(Mhc, MatchesReference) {
  for_each_seed(100, [](Random& random) {
    const Dims tokens = random.shape(2, 9);
    const int64_t n = random.one_in(3) ? 4 : random.size(11);
    const int64_t width = random.size(2400 / std::max<int64_t>(product(tokens), 2));
    check_post(random, tokens, n, width, /*identity=*/random.one_in(4));
  });
}

TEST_P(Mhc, MatchesReferenceForEveryNumberOfStreams) {
  for_each_dtype_and_alignment([](Random& random) {
    for (int64_t n = 1; n <= 10; ++n) check_post(random, {5}, n, 40, /*identity=*/false);
    check_post(random, {5}, 6, 40, /*identity=*/true);
  });
}

// Only such streams are written past the cache.
TEST_P(Mhc, MatchesReferenceOnLongStreamsOfWholeCacheLines) {
  for_each_dtype_and_alignment([](Random& random) {
    for (const int64_t n : {3, 4, 5}) check_post(random, {2}, n, 1056, /*identity=*/false);
    check_post(random, {2}, 2, 1056, /*identity=*/true);
  });
}

// GPUs write NaN as 0x7fffffff, which careless rounding to bfloat16 turns into zero.
TEST_P(Mhc, KeepsNanWhateverItsPayload) {
  for (const std::uint32_t bits : {0x7fffffffU, 0xffffffffU, 0x7f800001U, 0xffff8000U}) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      const Tensor x(dtype, {1, 40}, std::vector(40, 1.0));
      const Tensor h_out(dtype, {40}, std::vector(40, 1.0));
      const Tensor out(dtype, {1, 40}, std::vector(40, 1.0));
      const Tensor h_post(DType::float32, {1});
      write(h_post.view().data, bits);
      mhc_post(x, std::nullopt, h_out, h_post, out);
      EXPECT_TRUE(identical(out.values(), std::vector<double>(40, NAN)));
    }
  }
}

}  // namespace
}  // namespace tilewright::test
