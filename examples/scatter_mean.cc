// The mean of each node's messages in a small graph, and the division step alone.
#include <tilewright/scatter.h>

#include <array>
#include <cstdint>
#include <cstdio>

namespace tw = tilewright;

int main() {
  constexpr tw::DType f32 = tw::DType::float32;
  const std::array<float, 6> messages{1, 2, 10, 20, 3, 6};  // [3 edges, 2 features]
  const std::array<std::int64_t, 3> target{0, 2, 0};

  std::array<float, 6> means{};  // [3 nodes, 2 features]
  tw::scatter_mean({messages.data(), f32, {3, 2}}, {target.data(), tw::DType::int64, {3}},
                   {means.data(), f32, {3, 2}}, /*dim=*/0);
  for (std::size_t node = 0; node < 3; ++node) {
    std::printf("node %zu: [%g, %g]\n", node, means[2 * node], means[(2 * node) + 1]);
  }

  std::array<float, 6> sums{4, 8, 0, 0, 10, 20};
  const std::array<std::int32_t, 3> count{2, 0, 1};
  const tw::MutableTensorView in_place(sums.data(), f32, {3, 2});
  tw::scatter_mean_div(in_place, {count.data(), tw::DType::int32, {3}}, in_place);

  return means == std::array<float, 6>{2, 4, 0, 0, 10, 20} && sums == means ? 0 : 1;
}
