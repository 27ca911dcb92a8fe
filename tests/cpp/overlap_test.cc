// Tests the detection of overlapping views against a listing of every byte.
#include "core/overlap.h"

#include <set>

#include "support/harness.h"

namespace tilewright::test {
namespace {

TensorView random_view(Random& random, const std::byte* middle) {
  TensorView view(middle + random.between(-40, 40),
                  random.pick({DType::uint8, DType::float16, DType::float32}), {});
  for (int64_t axes = random.between(0, 3); axes > 0; --axes) {
    view.shape.push_back(random.between(random.one_in(20) ? 0 : 1, 5));
    view.strides.push_back(random.between(-14, 14));
  }
  return view;
}

std::set<const void*> bytes_in(const TensorView& view) {
  std::set<const void*> bytes;
  for (int64_t i = 0; i < element_count(view); ++i) {
    const Dims position = unravel(i, view.shape);
    int64_t offset = 0;
    for (int axis = 0; axis < view.rank(); ++axis) offset += position[axis] * view.strides[axis];
    for (int64_t byte = 0; byte < size_of(view.dtype); ++byte) {
      bytes.insert(advanced(view.data, (offset * size_of(view.dtype)) + byte));
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  const std::vector<std::byte> memory(2000);
  for_each_seed(4000, [&](Random& random) {
    const TensorView a = random_view(random, &memory[1000]);
    const TensorView b = random_view(random, &memory[1000]);
    std::set<const void*> all = bytes_in(a);
    const std::size_t apart = all.size() + bytes_in(b).size();
    EXPECT_EQ(may_overlap_itself(a), std::ssize(all) < byte_count(a));
    all.merge(bytes_in(b));
    EXPECT_EQ(may_overlap(a, b), all.size() < apart);
  });
}

TEST(Overlap, TellsLargeInterleavedViewsApart) {
  const std::vector<float> memory(256);  // only addresses are compared
  const TensorView left(memory.data(), DType::float32, {1 << 26, 64}, {128, 1});
  EXPECT_FALSE(may_overlap(left, {&memory[64], DType::float32, {1 << 25, 64}, {256, 1}}));
  EXPECT_TRUE(may_overlap(left, {&memory[65], DType::float32, {1 << 25, 64}, {256, 1}}));
  EXPECT_FALSE(may_overlap_itself(left));
}

}  // namespace
}  // namespace tilewright::test
