#include "cpu/simd/simd.h"
#include "ops/mx/cpu/convert_kernels.h"

namespace tilewright::mx {
namespace {

using namespace simd;

/// As many blocks as a vector has lanes, so that their scales are worked out together.
constexpr int64_t run_size = lanes * block_size;
constexpr int packs_per_block = block_size / pack_size;

/// The bits of a block's magnitudes, reduced to one vector. As integers, NaN and Inf are the
/// largest.
template <class T>
TILEWRIGHT_INLINE I32 largest_bits(const T* block) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    I16 largest{};
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < block_size; at += pack_size) {
      largest = max(largest, load_vector<I16>(block + at) & INT16_MAX);
    }
    return as<I32>(max(largest, as<I16>(as<U32>(largest) << 16))) & ~0xffff;
  } else {
    I32 largest{};
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < block_size; at += pack_size) {
      const Pack values = load<Order::any>(block + at);
      largest =
          max(largest, max(as<I32>(values.low) & INT32_MAX, as<I32>(values.high) & INT32_MAX));
    }
    return largest;
  }
}

/// Lane i gets the largest bits of block i, by merging halves: one shuffle pair for each block,
/// where reducing each on its own would take log(lanes).
template <int blocks, class T>
TILEWRIGHT_INLINE I32 largest_of_each(const T* first) {
  if constexpr (blocks == 1) {
    return largest_bits(first);
  } else {
    constexpr int half = blocks / 2;
    const I32 a = largest_of_each<half>(first);
    const I32 b = largest_of_each<half>(first + (half * block_size));
    return [&]<int... i>(std::integer_sequence<int, i...>) {
      return max(
          __builtin_shufflevector(a, b, ((i & half) != 0 ? i + lanes : i)...),
          __builtin_shufflevector(a, b, ((i & half) != 0 ? (i ^ half) + lanes : i ^ half)...));
    }(std::make_integer_sequence<int, lanes>{});
  }
}

/// The code of each value times `factor`, in the low byte of its lane.
template <MXFormat format>
TILEWRIGHT_INLINE I32 encode(F32 value, F32 factor) {
  constexpr FloatFormat element = element_format(format);
  constexpr int dropped = float_mantissa_bits - element.mantissa_bits;
  constexpr int smallest_normal = (128 - element.bias()) << float_mantissa_bits;
  constexpr int largest =
      smallest_normal - float_one + static_cast<int>(element.max_code() << dropped);
  const I32 magnitude = min(as<I32>(value * factor) & INT32_MAX, I32{} + largest);

  // Add a float whose last place is the element's: the sum rounds to nearest even, and its low bits
  // count last places. Its exponent, shifted down, is the rest of the code, give or take a constant
  // that those low bits cancel in advance.
  constexpr int offset = (smallest_normal + (dropped << float_mantissa_bits)) >> dropped;
  const I32 binade = max(magnitude & 0x7f800000, I32{} + smallest_normal);
  const I32 rounder = binade + ((dropped << float_mantissa_bits) + (-offset & 0xff));
  const I32 sum = as<I32>(as<F32>(magnitude) + as<F32>(rounder));
  return ((sum + (sum >> dropped)) & 0xff) | as<I32>(as<U32>(value) >> 31 << (element.bits() - 1));
}

/// The codes of a pack, with two neighbours side by side in the low bits of each lane.
template <MXFormat format, class T>
TILEWRIGHT_INLINE I32 encode_pairs(const T* pack, int scale) {
  constexpr int bits = element_format(format).bits();
  const Pack values = load<Order::any>(pack);
  const F32 factor = splat(as<float>(((2 * scale_bias) - scale) << float_mantissa_bits));
  const I32 low = encode<format>(values.low, factor);
  const I32 high = encode<format>(values.high, factor);
  if constexpr (std::is_same_v<T, BFloat16>) return low | (high << bits);
  const I32 halves = as<I32>(narrow(low, high));
  return (halves | (halves >> (16 - bits))) & ((1 << (2 * bits)) - 1);
}

/// Below this scale a subnormal can round to more than zero, and subtracting exponents misreads it.
constexpr int min_integer_scale = 3;

/// The same for a checkpoint's usual case, bfloat16 to e2m1, at twice the lanes: all in integers.
TILEWRIGHT_INLINE I32 encode_bfloat16_pairs(const BFloat16* pack, int scale) {
  const auto bits = load_vector<I16>(pack);
  // The scaled magnitude, counted from 1.0 in 64ths of an e2m1 step. From there up it only rounds.
  const I16 excess = (bits & INT16_MAX) - static_cast<std::int16_t>(scale << 7);
  const I16 steps = (excess + 31 + ((excess >> 6) & 1)) >> 6;
  const I16 code = min(max(steps, I16{}), I16{} + 5) - (excess > -256) - (excess >= -64);
  const I32 halves = as<I32>(code | ((bits >> 12) & 8));
  return (halves | (halves >> 12)) & 0xff;
}

template <MXFormat format, auto encode_pack, class T>
TILEWRIGHT_INLINE void encode_run(const T* x, I32 scales, std::uint8_t* data) {
  constexpr int packs_per_vector = 16 / element_format(format).bits();
  int scale_of[lanes];
  store_vector(scale_of, scales);
#pragma GCC unroll 1
  for (unsigned first = 0; first < lanes * packs_per_block; first += packs_per_vector) {
    const auto pairs = [&](unsigned i) {
      const T* pack = x + ((first + i) * pack_size);
      prefetch_pack(pack, 2048);
      return encode_pack(pack, scale_of[(first + i) / packs_per_block]);
    };
    if constexpr (packs_per_vector == 4) {
      store_vector(data, narrow(narrow(pairs(0), pairs(1)), narrow(pairs(2), pairs(3))));
    } else {  // `narrow` is signed
      store_vector(data, as<U16>(narrow(pairs(0) - 0x8000, pairs(1) - 0x8000)) ^ 0x8000);
    }
    data += vector_bytes;
  }
}

TILEWRIGHT_INLINE bool any_lane(I32 mask) {
  return across_lanes(mask, [](I32 a, I32 b) { return a | b; })[0] != 0;
}

template <MXFormat format, class T>
[[gnu::flatten, gnu::noinline]] void quantize_run(const T* x, int carry, std::uint8_t* data,
                                                  std::uint8_t* scale) {
  constexpr FloatFormat element = element_format(format);
  constexpr int infinity = 0x7f800000;
  const I32 largest = min(largest_of_each<lanes>(x), I32{} + infinity);
  const I32 scales =
      max(((largest + carry) >> float_mantissa_bits) - element.max_exponent(), I32{});
  const I32 not_finite = largest == infinity;
  store_vector(scale,
               lanes_of<0, lanes>(narrow(narrow(scales | (not_finite & nan_scale), I32{}), I16{})));

  if constexpr (format == MXFormat::e2m1 && std::is_same_v<T, BFloat16>) {
    if (!any_lane(not_finite | ((scales < min_integer_scale) & (largest != 0)))) {
      return encode_run<format, encode_bfloat16_pairs>(x, max(scales, I32{} + min_integer_scale),
                                                       data);
    }
  }
  encode_run<format, encode_pairs<format, T>>(x, scales, data);

  // The codes of a NaN block mean nothing; zero them so that every instruction set agrees.
  if (!any_lane(not_finite)) return;
  constexpr int64_t block_bytes = data_bytes(format, block_size);
  for (int block = 0; block < lanes; ++block) {
    if (scale[block] == nan_scale) __builtin_memset(data + (block * block_bytes), 0, block_bytes);
  }
}

template <MXFormat format, class T>
void quantize_row(const T* x, int64_t length, int carry, std::uint8_t* data, std::uint8_t* scale) {
  for (; length >= run_size; length -= run_size) {
    quantize_run<format>(x, carry, data, scale);
    x += run_size;
    data += data_bytes(format, run_size);
    scale += lanes;
  }
  if (length <= 0) return;
  T padded[run_size] = {};
  std::uint8_t codes[run_size];
  std::uint8_t scales[lanes];
  __builtin_memcpy(padded, x, static_cast<std::size_t>(length) * sizeof(T));
  quantize_run<format>(padded, carry, codes, scales);
  __builtin_memcpy(data, codes, static_cast<std::size_t>(data_bytes(format, length)));
  __builtin_memcpy(scale, scales, static_cast<std::size_t>(block_count(length)));
}

template <class T>
void quantize(const QuantizeOperands& operands, Tile tile) {
  with_format(operands.format, [&]<MXFormat format>() {
    const int carry = scale_carry(element_format(format), operands.rounding);
    const int64_t col = tile.cols.begin;
    if (operands.rows_join) {  // short rows would each end in a padded run
      tile = {{tile.rows.begin, tile.rows.begin + 1},
              {col, col + (tile.rows.size() * tile.cols.size())}};
    }
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      quantize_row<format>(operands.x.at<T>(row) + col, tile.cols.size(), carry,
                           operands.data.at<std::uint8_t>(row) + data_bytes(format, col),
                           operands.scale.at<std::uint8_t>(row) + (col / block_size));
    }
  });
}

constexpr QuantizeKernels quantize_kernels{.quantize = TILEWRIGHT_BY_FLOAT_TYPE(quantize)};

}  // namespace
}  // namespace tilewright::mx

TILEWRIGHT_EXPORT_KERNELS(mx::quantize_kernels);
