// Quantises activations to MXFP8 and weights to MXFP4, then multiplies them as stored.
#include <tilewright/mx.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace tw = tilewright;

int main() {
  constexpr std::int64_t n = 3;
  constexpr std::int64_t k = 64;
  const std::vector<float> activations(k, 0.75F);
  std::vector<float> weights;
  for (const float value : {1.5F, -8.0F, 0.25F}) weights.insert(weights.end(), k, value);

  std::vector<std::uint8_t> a_data(k);
  std::vector<std::uint8_t> a_scale(k / 32);
  const tw::MutableMXTensor a{.data = {a_data.data(), tw::DType::uint8, {1, k}},
                              .scale = {a_scale.data(), tw::DType::uint8, {1, k / 32}},
                              .format = tw::MXFormat::e4m3};
  tw::mx_quantize({activations.data(), tw::DType::float32, {1, k}}, a);

  std::vector<std::uint8_t> b_data(n * k / 2);
  std::vector<std::uint8_t> b_scale(n * k / 32);
  const tw::MutableMXTensor b{.data = {b_data.data(), tw::DType::uint8, {n, k / 2}},
                              .scale = {b_scale.data(), tw::DType::uint8, {n, k / 32}},
                              .format = tw::MXFormat::e2m1};
  tw::mx_quantize({weights.data(), tw::DType::float32, {n, k}}, b);

  std::vector<float> out(n);
  tw::mx_matmul(a, b, {out.data(), tw::DType::float32, {1, n}});
  std::printf("out = [%g, %g, %g]\n", out[0], out[1], out[2]);
  return out == std::vector<float>{72, -384, 12} ? 0 : 1;
}
