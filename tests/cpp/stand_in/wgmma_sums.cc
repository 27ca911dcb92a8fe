// Adds products as Hopper's tensor cores do: bfloat16 into a truncated float32, and FP8 coarsely.
#include "wgmma_sums.h"

#include <algorithm>

#include "cuda/ptx.cuh"

namespace stand_in {
namespace {

/// Each term of an FP8 sum, and the sum itself, keeps this many bits after the largest one's first.
constexpr int fp8_fraction_bits = 13;

constexpr std::uint32_t exponent_field = 0x7f800000;

// The tests add billions of products, so these go four at a time.
using Floats [[gnu::vector_size(16)]] = float;
using Integers [[gnu::vector_size(16)]] = int;

float masked(float value, std::uint32_t mask) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & mask);
}

struct Bfloat16Row {
  std::array<double, 16> values{};

  Bfloat16Row() = default;
  explicit Bfloat16Row(const OperandRow& bytes) {
    const auto halves = std::bit_cast<std::array<std::uint16_t, 16>>(bytes);
    for (std::size_t k = 0; k < 16; ++k) values[k] = tilewright::cuda::bfloat16_in(halves[k], 0);
  }
};

struct E4m3Row {
  Floats values[8]{};
  Floats binades[8]{};  ///< Each value's power of two.
  bool has_nan = false;

  E4m3Row() = default;
  explicit E4m3Row(const OperandRow& bytes) {
    static const auto decoded = [] {
      std::array<float, 256> all{};
      for (std::uint32_t code = 0; code < all.size(); ++code) {
        all[code] = static_cast<float>(tilewright::formats::e4m3.decode(code));
      }
      return all;
    }();
    for (std::size_t k = 0; k < 32; ++k) {
      const float value = decoded[bytes[k]];
      values[k / 4][k % 4] = value;
      binades[k / 4][k % 4] = masked(value, exponent_field);
      has_nan = has_nan || std::isnan(value);
    }
  }
};

float plus_dot(float start, const Bfloat16Row& a, const Bfloat16Row& b) {
  double sum = start;
  for (std::size_t k = 0; k < 16; ++k) sum += a.values[k] * b.values[k];
  return tilewright::cuda::truncated(sum);
}

/// The running sum and all 32 products are aligned to the largest exponent among them, truncated,
/// and added exactly. The result is truncated again.
float plus_dot(float start, const E4m3Row& a, const E4m3Row& b) {
  constexpr std::uint32_t kept_bits = ~0U << (23 - fp8_fraction_bits);
  if (a.has_nan || b.has_nan) return NAN;
  if (!std::isfinite(start)) return start;
  Floats largest{};
  for (int i = 0; i < 8; ++i) {
    const Floats binades = a.binades[i] * b.binades[i];
    largest = largest > binades ? largest : binades;
  }
  const float top = std::max({largest[0], largest[1], largest[2], largest[3]});
  if (top == 0) return masked(start, kept_bits);

  const float per_unit = (1 << fp8_fraction_bits) / std::max(top, masked(start, exponent_field));
  Integers units{static_cast<int>(start * per_unit)};
  for (int i = 0; i < 8; ++i) {
    units += __builtin_convertvector(a.values[i] * b.values[i] * per_unit, Integers);
  }
  const int total = units[0] + units[1] + units[2] + units[3];
  return masked(static_cast<float>(total) / per_unit, kept_bits);
}

template <class Row>
void add_products_of(const std::array<OperandRow, 16>& a, std::span<const OperandRow> tokens,
                     std::span<float> sums) {
  std::array<Row, 16> rows;
  std::ranges::transform(a, rows.begin(), [](const OperandRow& bytes) { return Row(bytes); });
  float* sum = sums.data();
  for (const OperandRow& bytes : tokens) {
    const Row token(bytes);
    for (const Row& row : rows) {
      *sum = plus_dot(*sum, row, token);
      ++sum;
    }
  }
}

}  // namespace

void add_products(WgmmaType type, const std::array<OperandRow, 16>& a,
                  std::span<const OperandRow> tokens, std::span<float> sums) {
  switch (type) {
    case WgmmaType::bfloat16: return add_products_of<Bfloat16Row>(a, tokens, sums);
    case WgmmaType::e4m3: return add_products_of<E4m3Row>(a, tokens, sums);
  }
}

}  // namespace stand_in
