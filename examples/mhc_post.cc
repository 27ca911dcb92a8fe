// One token's two residual streams swap places, in place, and take in a sublayer's output.
#include <tilewright/error.h>
#include <tilewright/mhc.h>

#include <array>
#include <cstdio>

namespace tw = tilewright;

int main() {
  constexpr tw::DType f32 = tw::DType::float32;
  std::array<float, 6> x{1, 2, 3, 4, 5, 6};      // [n = 2, D = 3]
  const std::array<float, 4> h_res{0, 1, 1, 0};  // [from, to]
  const std::array<float, 3> h_out{10, 20, 30};
  const std::array<float, 2> h_post{1, 0.5F};
  const tw::MutableTensorView streams(x.data(), f32, {2, 3});

  tw::mhc_post(streams, tw::TensorView(h_res.data(), f32, {2, 2}), {h_out.data(), f32, {3}},
               {h_post.data(), f32, {2}}, streams);
  std::printf("x = [[%g, %g, %g], [%g, %g, %g]]\n", x[0], x[1], x[2], x[3], x[4], x[5]);

  try {  // a bad argument throws before anything is written
    tw::mhc_post(streams, std::nullopt, {h_out.data(), f32, {2}}, {h_post.data(), f32, {2}},
                 streams);
  } catch (const tw::Error& error) {
    std::printf("%s\n", error.what());
  }
  return x == std::array<float, 6>{14, 25, 36, 6, 12, 18} ? 0 : 1;
}
