// One flag for a list of gradients of different shapes and dtypes.
#include <tilewright/finite.h>

#include <array>
#include <cstdint>
#include <cstdio>

namespace tw = tilewright;

int main() {
  const std::array<float, 6> weight{1, 2, 3, 4, 5, 1e38F};
  std::array<std::uint16_t, 2> bias{0x3f80, 0x4000};  // 1 and 2 as bfloat16
  const std::array<tw::TensorView, 2> gradients{{
      {weight.data(), tw::DType::float32, {2, 3}},
      {bias.data(), tw::DType::bfloat16, {2}},
  }};

  float clean = -1;
  tw::non_finite_check(gradients, {&clean, tw::DType::float32, {1}});
  bias[1] = 0x7f80;  // Inf
  float overflowed = -1;
  tw::non_finite_check(gradients, {&overflowed, tw::DType::float32, {1}});

  std::printf("clean: %g\nwith an Inf: %g\n", clean, overflowed);
  return clean == 0 && overflowed == 1 ? 0 : 1;
}
