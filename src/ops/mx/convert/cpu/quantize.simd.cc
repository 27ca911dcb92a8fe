#include "cpu/simd/simd.h"
#include "ops/mx/convert/cpu/quantize_kernels.h"

namespace tilewright::mx {
namespace {

using namespace simd;

/// As many blocks as a vector has lanes, so that their scales are worked out together.
constexpr int64_t run_size = lanes * block_size;
constexpr int packs_per_block = block_size / pack_size;

/// The bits of a block's magnitudes, reduced to one vector. As integers, NaN and Inf are the
/// largest. A lane holds two of bfloat16.
template <class T>
TILEWRIGHT_INLINE I32 largest_bits(const T* block) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    I16 largest{};
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < block_size; at += pack_size) {
      largest = max(largest, load_vector<I16>(block + at) & INT16_MAX);
    }
    return as<I32>(largest);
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
    using Lanes = std::conditional_t<std::is_same_v<T, BFloat16>, I16, I32>;
    const auto [near, far] = exchange_lanes<half>(
        largest_of_each<half>(first), largest_of_each<half>(first + (half * block_size)));
    return as<I32>(max(as<Lanes>(near), as<Lanes>(far)));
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

template <MXFormat format, class T>
TILEWRIGHT_INLINE void encode_run(const T* x, ReadAhead ahead, I32 scales, std::uint8_t* data) {
  constexpr int packs_per_vector = 16 / element_format(format).bits();
  int scale_of[lanes];
  store_vector(scale_of, scales);
#pragma GCC unroll 1
  for (unsigned first = 0; first < lanes * packs_per_block; first += packs_per_vector) {
    const auto pairs = [&](unsigned i) {
      const T* pack = x + ((first + i) * pack_size);
      ahead.pack(pack);
      return encode_pairs<format>(pack, scale_of[(first + i) / packs_per_block]);
    };
    if constexpr (packs_per_vector == 4) {
      store_vector(data, narrow(narrow(pairs(0), pairs(1)), narrow(pairs(2), pairs(3))));
    } else {  // `narrow` is signed
      store_vector(data, as<U16>(narrow(pairs(0) - 0x8000, pairs(1) - 0x8000)) ^ 0x8000);
    }
    data += vector_bytes;
  }
}

#ifdef TILEWRIGHT_HAS_BYTES

/// Below this scale a subnormal can round to more than zero, and subtracting exponents misreads it.
constexpr int min_integer_scale = 3;

/// The e2m1 codes of two packs, as `saturate_to_bytes` orders them. Rounding changes only at
/// quarters of a binade, so a table over those does it. `origins` are the quarters that hold 0.25.
TILEWRIGHT_INLINE U8 look_up_codes(const BFloat16* packs, I16 origin, I16 second_origin) {
  const auto a = load_vector<I16>(packs);
  const auto b = load_vector<I16>(packs + pack_size);
  const auto quarters = [](I16 bits) { return as<I16>((as<U16>(bits) + as<U16>(bits)) >> 6); };

  // A tie that goes down to even joins the quarter below it.
  const I8 ties_down = saturate_to_bytes(a & 0x5f, b & 0x5f) == 0;
  const I8 quarter =
      max(saturate_to_bytes(quarters(a) - origin, quarters(b) - second_origin), I8{} - 1) +
      ties_down;

  const U8 table = []<int... i>(std::integer_sequence<int, i...>) {
    constexpr std::uint8_t codes[] = {1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 6};
    return U8{codes[i % 16]...};
  }(std::make_integer_sequence<int, vector_bytes>{});
  const U8 magnitude = shuffle_bytes(table, as<U8>(min(quarter, I8{} + 15))) - as<U8>(quarter > 16);
  return magnitude | (as<U8>(as<U16>(saturate_to_bytes(a, b)) >> 4) & 8);
}

/// A checkpoint's usual case, bfloat16 to e2m1, at four times the lanes: all in bytes.
TILEWRIGHT_INLINE void encode_run_in_bytes(const BFloat16* x, ReadAhead ahead, I32 scales,
                                           std::uint8_t* data) {
  const I32 origins = (max(scales, I32{} + min_integer_scale) - 2) << 2;
  int origin_of[lanes];
  store_vector(origin_of, origins | (origins << 16));
#pragma GCC unroll 1
  for (unsigned first = 0; first < lanes * packs_per_block; first += 4, data += vector_bytes) {
    const auto pairs = [&](unsigned pack) {
      const auto origin = [&](unsigned i) {
        return as<I16>(I32{} + origin_of[(pack + i) / packs_per_block]);
      };
      ahead.lines(x + (pack * pack_size), 2 * pack_size * bytes_of<BFloat16>);
      const U16 codes = as<U16>(look_up_codes(x + (pack * pack_size), origin(0), origin(1)));
      return as<I16>(codes * 0x110) >> 8;  // the top byte gets both nibbles
    };
    const U32 words = as<U32>(saturate_to_bytes(pairs(first), pairs(first + 2)));
    store_vector(data, [&]<int... i>(std::integer_sequence<int, i...>) {
      return __builtin_shufflevector(words, words, ((i % (lanes / 4) * 4) + (i / (lanes / 4)))...);
    }(std::make_integer_sequence<int, lanes>{}));
  }
}

#endif

TILEWRIGHT_INLINE bool any_lane(I32 mask) {
  return across_lanes(mask, [](I32 a, I32 b) { return a | b; })[0] != 0;
}

template <MXFormat format, class T>
[[gnu::flatten, gnu::noinline]] void quantize_run(const T* x, ReadAhead ahead, int carry,
                                                  std::uint8_t* data, std::uint8_t* scale) {
  constexpr FloatFormat element = element_format(format);
  constexpr int infinity = 0x7f800000;
  I32 largest = largest_of_each<lanes>(x);
  if constexpr (std::is_same_v<T, BFloat16>) largest = max(largest, largest << 16) & ~0xffff;
  largest = min(largest, I32{} + infinity);
  const I32 scales =
      max(((largest + carry) >> float_mantissa_bits) - element.max_exponent(), I32{});
  const I32 not_finite = largest == infinity;
  store_vector(scale,
               lanes_of<0, lanes>(narrow(narrow(scales | (not_finite & nan_scale), I32{}), I16{})));

#ifdef TILEWRIGHT_HAS_BYTES
  if constexpr (format == MXFormat::e2m1 && std::is_same_v<T, BFloat16>) {
    if (!any_lane(not_finite | ((scales < min_integer_scale) & (largest != 0)))) {
      return encode_run_in_bytes(x, ahead, scales, data);
    }
  }
#endif
  encode_run<format>(x, ahead, scales, data);

  // The codes of a NaN block mean nothing; zero them so that every instruction set agrees.
  if (!any_lane(not_finite)) return;
  constexpr int64_t block_bytes = data_bytes(format, block_size);
  for (int block = 0; block < lanes; ++block) {
    if (scale[block] == nan_scale) __builtin_memset(data + (block * block_bytes), 0, block_bytes);
  }
}

/// Where a block's codes and scale go.
struct Target {
  std::uint8_t* data;
  std::uint8_t* scale;
  int64_t bytes;
};

/// Collects the blocks that rows have left over into whole runs.
template <MXFormat format, class T>
class Leftovers {
 public:
  explicit Leftovers(int carry) : carry_(carry) {}

  TILEWRIGHT_INLINE void add(const T* x, int64_t length, Target target) {
    T* block = values_ + (count_ * block_size);
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < block_size; at += vector_bytes / bytes_of<T>) {
      store_vector(block + at,
                   at < length ? load_bytes(x + at, (length - at) * bytes_of<T>) : U8{});
    }
    targets_[count_] = target;
    if (++count_ == lanes) flush();
  }

  [[gnu::noinline]] void flush() {
    if (count_ == 0) return;
    constexpr int64_t block_bytes = data_bytes(format, block_size);
    std::uint8_t codes[run_size];
    std::uint8_t scales[lanes];
    for (int64_t at = count_ * block_size; at < run_size; ++at) values_[at] = {};
    const ReadAhead nearby(0, cache_line);  // these values are in the cache already
    quantize_run<format>(values_, nearby, carry_, codes, scales);
    for (int64_t i = 0; i < count_; ++i) {
      const std::uint8_t* block = codes + (i * block_bytes);
      if (targets_[i].bytes == block_bytes) {
        __builtin_memcpy(targets_[i].data, block, block_bytes);
      } else {
        __builtin_memcpy(targets_[i].data, block, static_cast<std::size_t>(targets_[i].bytes));
      }
      *targets_[i].scale = scales[i];
    }
    count_ = 0;
  }

 private:
  int carry_;
  int64_t count_ = 0;
  alignas(cache_line) T values_[run_size];
  Target targets_[lanes];
};

template <class T>
void quantize(const QuantizeOperands& operands, Tile tile) {
  with_format(operands.format, [&]<MXFormat format>() {
    const int carry = scale_carry(element_format(format), operands.rounding);
    const int64_t col = tile.cols.begin;
    const ReadAhead ahead(tile.cols.size() * bytes_of<T>, operands.x.offsets().stride());
    if (operands.rows_join) {  // which spares copying their ends
      tile = {{tile.rows.begin, tile.rows.begin + 1},
              {col, col + (tile.rows.size() * tile.cols.size())}};
    }
    Leftovers<format, T> leftovers(carry);
    const int64_t length = tile.cols.size();
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const T* x = operands.x.at<T>(row) + col;
      std::uint8_t* data = operands.data.at<std::uint8_t>(row) + data_bytes(format, col);
      std::uint8_t* scale = operands.scale.at<std::uint8_t>(row) + (col / block_size);
      int64_t at = 0;
      for (; at + run_size <= length; at += run_size) {
        quantize_run<format>(x + at, ahead, carry, data + data_bytes(format, at),
                             scale + (at / block_size));
      }
      for (; at < length; at += block_size) {
        const int64_t rest = min(block_size, length - at);
        ahead.lines(x + at, rest * bytes_of<T>);
        leftovers.add(
            x + at, rest,
            {data + data_bytes(format, at), scale + (at / block_size), data_bytes(format, rest)});
      }
    }
    leftovers.flush();
  });
}

constexpr QuantizeKernels quantize_kernels{.quantize = TILEWRIGHT_BY_FLOAT_TYPE(quantize)};

}  // namespace
}  // namespace tilewright::mx

TILEWRIGHT_EXPORT_KERNELS(mx::quantize_kernels);
