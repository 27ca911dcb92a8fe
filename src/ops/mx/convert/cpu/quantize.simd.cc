// The CPU's quantiser. It works in *runs* of as many blocks as a vector has lanes, so that their
// scales are worked out together, a block to a lane.
#include "cpu/simd/simd.h"
#include "ops/mx/convert/cpu/narrow_floats.h"
#include "ops/mx/convert/cpu/quantize_kernels.h"

namespace tilewright::mx::on_cpu {
namespace {

using namespace simd;

template <MXFormat format>
constexpr int64_t block_of = describe(format).block;

template <MXFormat format>
constexpr int64_t run_of = lanes * block_of<format>;

template <class T>
constexpr int64_t per_vector = vector_bytes / bytes_of<T>;

// ---- Largest magnitudes
//
// Magnitudes are compared as integers, which ranks NaN and Inf above every finite value.

template <class T>
using Bits = std::conditional_t<std::is_same_v<T, float>, I32, I16>;

template <class T>
TILEWRIGHT_INLINE Bits<T> magnitudes(U8 values) {
  if constexpr (std::is_same_v<T, float>) {
    return as<I32>(values) & INT32_MAX;
  } else {
    return as<I16>(values) & INT16_MAX;
  }
}

/// Returns each lane's magnitude as float32 bits. With a 16-bit type a 32-bit lane holds two
/// magnitudes, and the larger is taken.
template <class T>
TILEWRIGHT_INLINE I32 to_float_bits(Bits<T> magnitudes) {
  const I32 bits = as<I32>(magnitudes);
  if constexpr (std::is_same_v<T, float>) return bits;
  const I32 upper = max(bits, bits << 16) & ~0xffff;
  if constexpr (std::is_same_v<T, BFloat16>) return upper;
  return as<I32>(widen_halves(as<U16>(narrow(upper >> 16, I32{}))).low);
}

/// Finds the largest magnitudes of `count` consecutive stretches of `length` elements. Merging them
/// pairwise costs one pair of shuffles for each stretch, whereas reducing each alone would cost
/// log(lanes). In every group of `count` lanes, lane i gets the largest magnitude that stretch i
/// has in that group's lanes.
template <int count, int64_t length, class T>
TILEWRIGHT_INLINE Bits<T> largest_of_each(const T* first) {
  if constexpr (count == 1) {
    Bits<T> largest = magnitudes<T>(load_vector<U8>(first));
    TILEWRIGHT_UNROLL
    for (int64_t at = per_vector<T>; at < length; at += per_vector<T>) {
      largest = max(largest, magnitudes<T>(load_vector<U8>(first + at)));
    }
    return largest;
  } else {
    constexpr int half = count / 2;
    const auto [near, far] =
        exchange_lanes<half>(as<I32>(largest_of_each<half, length>(first)),
                             as<I32>(largest_of_each<half, length>(first + (half * length))));
    return max(as<Bits<T>>(near), as<Bits<T>>(far));
  }
}

/// Lane i gets the float32 bits of the largest magnitude in block i of a run.
template <int64_t block, class T>
TILEWRIGHT_INLINE I32 largest_of_blocks(const T* run) {
  if constexpr (block >= per_vector<T>) {
    return to_float_bits<T>(largest_of_each<lanes, block>(run));
  } else {  // A vector holds two blocks, so even blocks end up in the low lanes.
    static_assert(2 * block == per_vector<T>);
    const I32 halves = to_float_bits<T>(largest_of_each<lanes / 2, per_vector<T>>(run));
    return [&]<int... i>(std::integer_sequence<int, i...>) {
      return __builtin_shufflevector(halves, halves, ((i % 2 * (lanes / 2)) + (i / 2))...);
    }(std::make_integer_sequence<int, lanes>{});
  }
}

/// Returns the float32 bits of the largest magnitude among `length` values.
template <class T>
TILEWRIGHT_INLINE int largest_of(const T* x, int64_t length, ReadAhead ahead) {
  constexpr int64_t step = 2 * cache_line / bytes_of<T>;
  Bits<T> largest[2] = {};
  int64_t at = 0;
  for (; at + step <= length; at += step) {
    ahead.lines(x + at, step * bytes_of<T>);
    TILEWRIGHT_UNROLL
    for (int64_t i = 0; i < step / per_vector<T>; ++i) {
      const U8 values = load_vector<U8>(x + at + (i * per_vector<T>));
      largest[i % 2] = max(largest[i % 2], magnitudes<T>(values));
    }
  }
  for (; at < length; at += per_vector<T>) {
    largest[0] = max(largest[0], magnitudes<T>(load_bytes(x + at, (length - at) * bytes_of<T>)));
  }
  return across_lanes(to_float_bits<T>(max(largest[0], largest[1])),
                      [](I32 a, I32 b) { return max(a, b); })[0];
}

// ---- Elements

/// Returns the e2m1 codes of magnitudes m below 2^14. The code is min(2m, m + 2, m / 2 + 4, 7),
/// rounded to nearest even. Adding 2^23 rounds each candidate and leaves it in the low 16 bits of
/// its lane. The minimum with 7 also clears the high 16 bits.
TILEWRIGHT_INLINE I32 e2m1_codes(F32 magnitude) {
  constexpr float integers = 0x1p23F;
  const I16 below_two = as<I16>(fma(magnitude, splat(2), splat(integers)));
  const I16 below_four = as<I16>(magnitude + (integers + 2));
  const I16 above_four = as<I16>(fma(magnitude, splat(0.5F), splat(integers + 4)));
  return as<I32>(min(min(below_two, below_four), min(above_four, as<I16>(I32{} + 7))));
}

/// Divides exactly, because rounding ties are common and a reciprocal would move some of them to
/// the other side. Adding zero turns -0 into +0, as compressed-tensors does.
TILEWRIGHT_INLINE F32 quotient(F32 value, F32 divisor) { return (value / divisor) + 0.0F; }

/// The code of each value under its block's scale, in the low byte of its lane.
template <MXFormat format>
TILEWRIGHT_INLINE I32 encode(F32 value, F32 scaling) {
  constexpr FloatFormat element = describe(format).element;
  constexpr bool multiplies = describe(format).scale == ScaleType::e8m0;
  const F32 scaled = multiplies ? value * scaling : quotient(value, scaling);
  const I32 magnitude = as<I32>(scaled) & INT32_MAX;
  const I32 sign = as<I32>(as<U32>(scaled) >> 31 << (element.bits() - 1));
  if constexpr (element.bits() == 4) {
    return e2m1_codes(as<F32>(magnitude)) | sign;
  } else {
    return round_to_narrow<element>(magnitude).code | sign;
  }
}

/// The codes of a pack, with two neighbours side by side in the low bits of each lane.
template <MXFormat format, class T>
TILEWRIGHT_INLINE I32 encode_pairs(const T* pack, Pack scaling) {
  constexpr int bits = describe(format).bits();
  const Pack values = load<Order::any>(pack);
  const I32 low = encode<format>(values.low, scaling.low);
  const I32 high = encode<format>(values.high, scaling.high);
  if constexpr (std::is_same_v<T, BFloat16>) return low | (high << bits);
  const I32 halves = as<I32>(narrow(low, high));
  return (halves | (halves >> (16 - bits))) & ((1 << (2 * bits)) - 1);
}

/// Gives each element of a pack its block's entry in `of_block`, in the order in which
/// `load<Order::any>` leaves the elements.
template <int64_t block, class T>
TILEWRIGHT_INLINE Pack spread_over_pack(const float* of_block, unsigned pack) {
  if constexpr (block >= pack_size) {
    return splat_pack(of_block[pack / (block / pack_size)]);
  } else {
    static_assert(block == lanes);
    const Pack natural{splat(of_block[2 * pack]), splat(of_block[(2 * pack) + 1])};
    if constexpr (!std::is_same_v<T, BFloat16>) return natural;
    const F32 even_or_odd = lanes_of<lanes / 2, lanes>(natural.low, natural.high);
    return {even_or_odd, even_or_odd};
  }
}

template <MXFormat format, class T>
TILEWRIGHT_INLINE void encode_run(const T* x, ReadAhead ahead, F32 scalings, std::uint8_t* data) {
  constexpr int packs_per_vector = 16 / describe(format).bits();
  float scaling_of[lanes];
  store_vector(scaling_of, scalings);
#pragma GCC unroll 1
  for (unsigned first = 0; first < run_of<format> / pack_size; first += packs_per_vector) {
    const auto pairs = [&](unsigned i) {
      const T* pack = x + ((first + i) * pack_size);
      ahead.pack(pack);
      return encode_pairs<format>(pack,
                                  spread_over_pack<block_of<format>, T>(scaling_of, first + i));
    };
    if constexpr (packs_per_vector == 4) {
      store_vector(data, narrow(narrow(pairs(0), pairs(1)), narrow(pairs(2), pairs(3))));
    } else {  // `narrow` is signed, so the values are moved into its range and back.
      store_vector(data, as<U16>(narrow(pairs(0) - 0x8000, pairs(1) - 0x8000)) ^ 0x8000);
    }
    data += vector_bytes;
  }
}

#ifdef TILEWRIGHT_HAS_BYTES

/// The least scale byte that `encode_bfloats` accepts. Under a smaller scale a subnormal can round
/// to a code other than zero, and subtracting exponents would misread that subnormal.
constexpr int min_integer_scale = 3;

/// The input of `look_up_codes`. A bfloat16's exponent and top two mantissa bits number the
/// *quarter* of a binade in which it lies. `origin` is the number of the quarter that holds 0.25
/// times the block's scale, which is where the table of codes starts.
struct Bfloats {
  I16 bits;
  I16 origin;
};

TILEWRIGHT_INLINE I32 origins_under(I32 scales) {
  const I32 origins = (scales - 2) << 2;
  return origins | (origins << 16);
}

/// Returns the e2m1 codes of two packs, in the order of `saturate_to_bytes`. The code changes only
/// from one quarter to the next, so it can be looked up in a table of quarters.
TILEWRIGHT_INLINE U8 look_up_codes(Bfloats first, Bfloats second) {
  const I16 a = first.bits;
  const I16 b = second.bits;
  const auto quarters = [](I16 bits) { return as<I16>((as<U16>(bits) + as<U16>(bits)) >> 6); };

  // A tie that must round down to an even code is counted in the quarter below it.
  const I8 ties_down = saturate_to_bytes(a & 0x5f, b & 0x5f) == 0;
  const I8 quarter =
      max(saturate_to_bytes(quarters(a) - first.origin, quarters(b) - second.origin), I8{} - 1) +
      ties_down;

  const U8 table = []<int... i>(std::integer_sequence<int, i...>) {
    constexpr std::uint8_t codes[] = {1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 6};
    return U8{codes[i % 16]...};
  }(std::make_integer_sequence<int, vector_bytes>{});
  const U8 magnitude = shuffle_bytes(table, as<U8>(min(quarter, I8{} + 15))) - as<U8>(quarter > 16);
  return magnitude | (as<U8>(as<U16>(saturate_to_bytes(a, b)) >> 4) & 8);
}

/// Truncates a pack to bfloat16, in memory order, and sets the last bit of each value that lost any
/// bits. Such a value rounds to the same e2m1 code as the original does.
template <class T>
TILEWRIGHT_INLINE I16 round_to_odd(Pack values) {
  const U32 low = as<U32>(values.low);
  const U32 high = as<U32>(values.high);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto interleave = []<int... i>(U32 even, U32 odd, std::integer_sequence<int, i...>) {
      return __builtin_shufflevector(as<U16>(even), as<U16>(odd), (i + (i % 2 * pack_size))...);
    };
    constexpr std::make_integer_sequence<int, pack_size> all;
    return as<I16>(interleave(low >> 16, high, all) |
                   min(interleave(low, high << 16, all), U16{} + 1));
  } else {
    const auto cut = [](U32 bits) { return as<I32>(bits | ((bits & 0xffff) + 0xffff)) >> 16; };
    return narrow(cut(low), cut(high));
  }
}

/// Encodes a run to e2m1 with byte arithmetic, which has four times the lanes of float32.
/// `bfloats(pack)` returns the `Bfloats` of each pack.
template <MXFormat format, class T, class Source>
TILEWRIGHT_INLINE void encode_run_in_bytes(const T* x, ReadAhead ahead, std::uint8_t* data,
                                           Source bfloats) {
#pragma GCC unroll 1
  for (unsigned first = 0; first < run_of<format> / pack_size; first += 4, data += vector_bytes) {
    const auto pairs = [&](unsigned pack) {
      ahead.lines(x + (pack * pack_size), 2 * pack_size * bytes_of<T>);
      const U16 codes = as<U16>(look_up_codes(bfloats(pack), bfloats(pack + 1)));
      return as<I16>(codes * 0x110) >> 8;  // The product puts both nibbles in the top byte.
    };
    const U32 words = as<U32>(saturate_to_bytes(pairs(first), pairs(first + 2)));
    store_vector(data, [&]<int... i>(std::integer_sequence<int, i...>) {
      return __builtin_shufflevector(words, words, ((i % (lanes / 4) * 4) + (i / (lanes / 4)))...);
    }(std::make_integer_sequence<int, lanes>{}));
  }
}

/// Encodes bfloat16 values under power-of-two scales. The values need no multiplication, because
/// such a scale only moves the origin of the table.
template <MXFormat format>
TILEWRIGHT_INLINE void encode_bfloats(const BFloat16* x, ReadAhead ahead, I32 scales,
                                      std::uint8_t* data) {
  int origin_of[lanes];
  store_vector(origin_of, origins_under(max(scales, I32{} + min_integer_scale)));
  encode_run_in_bytes<format>(x, ahead, data, [&](unsigned pack) {
    return Bfloats{load_vector<I16>(x + (pack * pack_size)),
                   as<I16>(I32{} + origin_of[pack / (block_of<format> / pack_size)])};
  });
}

template <MXFormat format, class T>
TILEWRIGHT_INLINE void encode_quotients(const T* x, ReadAhead ahead, F32 divisors,
                                        std::uint8_t* data) {
  float divisor_of[lanes];
  store_vector(divisor_of, divisors);
  encode_run_in_bytes<format>(x, ahead, data, [&](unsigned pack) {
    const Pack values = load<Order::any>(x + (pack * pack_size));
    const Pack by = spread_over_pack<block_of<format>, T>(divisor_of, pack);
    return Bfloats{round_to_odd<T>({quotient(values.low, by.low), quotient(values.high, by.high)}),
                   as<I16>(origins_under(I32{} + scale_bias))};
  });
}

#endif

// ---- Block scales

/// What decides a block's scale, besides its largest magnitude. Scales of type e8m0 use only
/// `carry`, and those of type e4m3 only `global`.
struct ScaleRule {
  int carry;
  GlobalScale global;
};

struct BlockScales {
  I32 largest;   ///< The float32 bits of each block's largest magnitude, with NaN counted as Inf.
  I32 bytes;     ///< The scale bytes, which are valid only for finite blocks.
  F32 scalings;  ///< Values are multiplied by these for e8m0, and divided for e4m3.
};

template <class T>
TILEWRIGHT_INLINE F32 nearest(F32 value) {
  if constexpr (std::is_same_v<T, float>) return value;
  const U8 rounded = round_to<Order::any, T>({value, value});
  return load<Order::any>(reinterpret_cast<const T*>(&rounded)).low;
}

template <MXFormat format, class T>
TILEWRIGHT_INLINE BlockScales choose_scales(const T* run, const ScaleRule& rule) {
  constexpr Format description = describe(format);
  const I32 largest = min(largest_of_blocks<block_of<format>>(run), I32{} + float_infinity);
  if constexpr (description.scale == ScaleType::e8m0) {
    const I32 exponent = (largest + rule.carry) >> float_mantissa_bits;
    const I32 bytes = max(exponent - description.element.max_exponent(), I32{});
    return {largest, bytes, as<F32>(((2 * scale_bias) - bytes) << float_mantissa_bits)};
  } else {
    static_assert(description.scale == ScaleType::e4m3);
    constexpr float largest_element = largest_value(description.element);
    F32 wanted = as<F32>(largest) / largest_element;
    if (!rule.global.in_float32) wanted = nearest<T>(wanted);
    wanted *= rule.global.value;
    wanted = wanted > largest_zero_scale ? wanted : splat(zero_block_scale);
    const Rounded scale = round_to_narrow<formats::e4m3>(as<I32>(wanted));
    return {largest, scale.code, scale.value / rule.global.value};
  }
}

// ---- Runs and rows

TILEWRIGHT_INLINE bool any_lane(I32 mask) {
  return across_lanes(mask, [](I32 a, I32 b) { return a | b; })[0] != 0;
}

/// Encodes a run with the fastest encoder that suits the instruction set and these scales.
template <MXFormat format, class T>
TILEWRIGHT_INLINE void encode_under(const T* x, ReadAhead ahead, const BlockScales& scales,
                                    std::uint8_t* data) {
#ifdef TILEWRIGHT_HAS_BYTES
  constexpr Format description = describe(format);
  if constexpr (description.bits() == 4 && description.scale == ScaleType::e4m3) {
    return encode_quotients<format>(x, ahead, scales.scalings, data);
  } else if constexpr (description.bits() == 4 && std::is_same_v<T, BFloat16>) {
    if (!any_lane((scales.bytes < min_integer_scale) & (scales.largest != 0))) {
      return encode_bfloats<format>(x, ahead, scales.bytes, data);
    }
  }
#endif
  encode_run<format>(x, ahead, scales.scalings, data);
}

template <MXFormat format, class T>
[[gnu::flatten, gnu::noinline]] void quantize_runs(const T* x, int64_t runs, ReadAhead ahead,
                                                   ScaleRule rule, std::uint8_t* data,
                                                   std::uint8_t* scale) {
  constexpr int nan = nan_byte(describe(format).scale);
  constexpr int64_t block_bytes = data_bytes(format, block_of<format>);
  std::uint8_t* const first_data = data;
  const std::uint8_t* const first_scale = scale;
  I32 any_not_finite{};
  BlockScales next = choose_scales<format>(x, rule);
  for (int64_t run = 0; run < runs; ++run) {
    // Choosing scales has a long latency, so we start the next run's before we encode this run.
    const BlockScales scales = next;
    if (run + 1 < runs) next = choose_scales<format>(x + run_of<format>, rule);
    const I32 not_finite = scales.largest == float_infinity;
    const I32 bytes = scales.bytes | (not_finite & nan);
    any_not_finite |= not_finite;
    store_vector(scale, lanes_of<0, lanes>(narrow(narrow(bytes, I32{}), I16{})));
    encode_under<format>(x, ahead, scales, data);
    x += run_of<format>;
    data += lanes * block_bytes;
    scale += lanes;
  }

  // The codes of a NaN block mean nothing; zero them so that every instruction set agrees.
  if (!any_lane(any_not_finite)) return;
  for (int64_t block = 0; block < runs * lanes; ++block) {
    if (first_scale[block] == nan)
      __builtin_memset(first_data + (block * block_bytes), 0, block_bytes);
  }
}

/// Where a block's codes and scale go.
struct Target {
  std::uint8_t* data;
  std::uint8_t* scale;
  int64_t bytes;
};

/// Collects the blocks that are left over at the ends of rows, and quantises them as whole runs.
template <MXFormat format, class T>
class Leftovers {
 public:
  explicit Leftovers(const ScaleRule& rule) : rule_(rule) {}

  TILEWRIGHT_INLINE void add(const T* x, int64_t length, Target target) {
    T* block = values_ + (count_ * block_length);
    if constexpr (describe(format).allows_partial_block) {
      TILEWRIGHT_UNROLL
      for (int64_t at = 0; at < block_length; at += per_vector<T>) {
        store_vector(block + at,
                     at < length ? load_bytes(x + at, (length - at) * bytes_of<T>) : U8{});
      }
    } else {
      __builtin_memcpy(block, x, block_length * sizeof(T));
    }
    targets_[count_] = target;
    if (++count_ == lanes) flush();
  }

  [[gnu::noinline]] void flush() {
    if (count_ == 0) return;
    constexpr int64_t block_bytes = data_bytes(format, block_length);
    std::uint8_t codes[run_length];
    std::uint8_t scales[lanes];
    for (int64_t at = count_ * block_length; at < run_length; ++at) values_[at] = {};
    const ReadAhead nearby(0, cache_line);  // These values are in the cache already.
    quantize_runs<format>(values_, 1, nearby, rule_, codes, scales);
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
  static constexpr int64_t block_length = block_of<format>;
  static constexpr int64_t run_length = run_of<format>;

  const ScaleRule& rule_;
  int64_t count_ = 0;
  alignas(cache_line) T values_[run_length];
  Target targets_[lanes];
};

/// Chooses how to prefetch a tile. It must see the tile's real rows, before any are joined.
template <class T>
TILEWRIGHT_INLINE ReadAhead read_ahead(const QuantizeOperands& operands, Tile tile) {
  return {tile.cols.size() * bytes_of<T>, operands.x.offsets().stride()};
}

/// Returns the tile as one long row if its rows are contiguous, so that only one row end needs
/// handling.
TILEWRIGHT_INLINE Tile with_rows_joined(const QuantizeOperands& operands, Tile tile) {
  if (!operands.rows_join) return tile;
  return {{tile.rows.begin, tile.rows.begin + 1},
          {tile.cols.begin, tile.cols.begin + (tile.rows.size() * tile.cols.size())}};
}

template <class T>
float largest_magnitude(const QuantizeOperands& operands, Tile tile) {
  const ReadAhead ahead = read_ahead<T>(operands, tile);
  tile = with_rows_joined(operands, tile);
  const int64_t length = tile.cols.size();
  const int64_t block =
      with_format(operands.format, []<MXFormat format>() { return block_of<format>; });
  int largest = 0;
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    const T* x = operands.x.at<T>(row) + tile.cols.begin;
    const int of_row = largest_of(x, length, ahead);
    if (of_row < float_infinity) {
      largest = max(largest, of_row);
      continue;
    }
    // The row holds a NaN or an Inf. Search it block by block, to leave such blocks out.
    for (int64_t at = 0; at < length; at += block) {
      const int of_block = largest_of(x + at, min(block, length - at), ahead);
      if (of_block < float_infinity) largest = max(largest, of_block);
    }
  }
  return as<float>(largest);
}

template <class T>
void quantize(const QuantizeOperands& operands, Tile tile, GlobalScale global) {
  const ReadAhead ahead = read_ahead<T>(operands, tile);
  tile = with_rows_joined(operands, tile);
  with_format(operands.format, [&]<MXFormat format>() {
    constexpr FloatFormat element = describe(format).element;
    constexpr int64_t block_length = block_of<format>;
    constexpr int64_t run_length = run_of<format>;
    const ScaleRule rule{scale_carry(element, operands.rounding), global};
    Leftovers<format, T> leftovers(rule);
    const int64_t col = tile.cols.begin;
    const int64_t length = tile.cols.size();
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const T* x = operands.x.at<T>(row) + col;
      std::uint8_t* data = operands.data.at<std::uint8_t>(row) + data_bytes(format, col);
      std::uint8_t* scale = operands.scale.at<std::uint8_t>(row) + (col / block_length);
      const int64_t runs = length / run_length;
      if (runs > 0) quantize_runs<format>(x, runs, ahead, rule, data, scale);
      for (int64_t at = runs * run_length; at < length; at += block_length) {
        const int64_t rest = min(block_length, length - at);
        ahead.lines(x + at, rest * bytes_of<T>);
        leftovers.add(
            x + at, rest,
            {data + data_bytes(format, at), scale + (at / block_length), data_bytes(format, rest)});
      }
    }
    leftovers.flush();
  });
}

constexpr QuantizeKernels quantize_kernels{
    .largest_magnitude =
        [](const QuantizeOperands& operands, Tile tile) {
          return with_float_type(operands.dtype,
                                 [&]<class T>() { return largest_magnitude<T>(operands, tile); });
        },
    .quantize = TILEWRIGHT_BY_FLOAT_TYPE(quantize),
};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::quantize_kernels);
