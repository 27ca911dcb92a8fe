// The CPU kernels that measure and scale one chunk of a gradient.
//
// A 2-norm is first tried in float32. If that sum overflows or nears underflow, the chunk is summed
// again in float64, relative to its largest magnitude. Other norms, and float64 elements, always
// take the second way.
#include "ops/finite/cpu/gradient_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/finite/cpu/list_ahead.h"

namespace tilewright::finite::on_cpu {
namespace {

using namespace simd;

constexpr double infinity = __builtin_inf();

template <class Body>
auto with_element_type(DType dtype, Body body) {
  return dtype == DType::float64 ? body.template operator()<double>()
                                 : with_float_type(dtype, body);
}

// ---- Counting and scaling

/// Counts NaNs and Infs by their bits. Without its sign, an infinity is one particular integer, and
/// the NaNs are the integers above it.
template <class T>
class Counter {
 public:
  TILEWRIGHT_INLINE void add(U8 elements) {
    const Lanes magnitudes = as<Lanes>(elements) & unsigned_bits;
    nans_ -= magnitudes > infinity_bits;
    infs_ -= magnitudes == infinity_bits;
  }

  TILEWRIGHT_INLINE Counts total() const {
    Counts counts;
    for (int lane = 0; lane < vector_bytes / bytes_of<T>; ++lane) {
      counts.nans += nans_[lane];
      counts.infs += infs_[lane];
    }
    return counts;
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, std::int16_t,
                                  std::conditional_t<sizeof(T) == 4, std::int32_t, int64_t>>;
  using Lanes = Vector<Bits, vector_bytes / sizeof(T)>;
  static constexpr auto unsigned_bits = static_cast<Bits>(~0ULL >> (65 - (8 * sizeof(T))));
  static constexpr auto infinity_bits = static_cast<Bits>(std::is_same_v<T, Half> ? 0x7c00
                                                          : sizeof(T) == 2        ? 0x7f80
                                                          : sizeof(T) == 4        ? 0x7f80'0000
                                                                                  : 0x7ffLL << 52);

  Lanes nans_{};
  Lanes infs_{};
};

template <class T>
TILEWRIGHT_INLINE U8 multiply(U8 elements, Factor factor) {
  if constexpr (std::is_same_v<T, double>) {
    return as<U8>(as<F64>(elements) * factor.whole);
  } else if constexpr (std::is_same_v<T, float>) {
    return as<U8>(as<F32>(elements) * factor.first * factor.second);
  } else {
    const Pack values = std::is_same_v<T, Half> ? widen_halves(as<U16>(elements))
                                                : widen_bfloats<Order::any>(as<U16>(elements));
    return round_to<Order::any, T>(values * splat_pack(factor.first) * splat_pack(factor.second));
  }
}

/// With a factor of one, this only counts, and writes nothing.
template <class T>
Counts scale_as(const Chunk& chunk, Factor factor) {
  auto* data = static_cast<std::byte*>(chunk.data);
  const int64_t bytes = chunk.bytes;
  const bool writes = factor.whole != 1;
  Counter<T> counter;
  const auto update = [&](int64_t at, int64_t length) __attribute__((always_inline)) {
    U8 elements = load_bytes(data + at, length);
    if (writes) {
      elements = multiply<T>(elements, factor);
      store_bytes(data + at, elements, length);
      // A factor that is not finite turns the zeros past the end into NaN.
      if (length < vector_bytes) elements = load_bytes(data + at, length);
    }
    counter.add(elements);
  };
  const ListAhead ahead(data, bytes, chunk.next);
  int64_t at = 0;
  for (; at + cache_line <= bytes; at += cache_line) {
    ahead.line(at);
    TILEWRIGHT_UNROLL
    for (int64_t offset = 0; offset < cache_line; offset += vector_bytes) {
      update(at + offset, vector_bytes);
    }
  }
  for (; at < bytes; at += vector_bytes) {
    update(at, bytes - at);
  }
  return counter.total();
}

Counts scale(const Chunk& chunk, const Factor& factor) {
  return with_element_type(chunk.dtype, [&]<class T>() { return scale_as<T>(chunk, factor); });
}

// ---- The norm in float32

/// From this size on, a chunk is read as two or four streams, because one stream of reads does not
/// keep memory busy. That is up to a seventh faster on a long chunk, but slower on a short one.
constexpr int64_t least_bytes_for_streams = 64 << 10;

/// Each partial sum takes 32 squares in float32 before it is added in float64. The result is not
/// finite if it cannot be trusted, which includes any chunk that holds a NaN or an Inf.
template <class T, bool in_streams>
double sum_of_squares(const Chunk& chunk) {
  // Each pack of a step has its own partial sums. Steps of more than four cache lines were a
  // seventh slower.
  constexpr int packs = pack_size * bytes_of<T> > cache_line ? 2 : 4;
  constexpr int64_t step = packs * pack_size * bytes_of<T>;
  constexpr int64_t span = 32 * step;  // bytes between additions in float64
  const auto* values = static_cast<const T*>(chunk.data);
  const int64_t count = chunk.bytes / bytes_of<T>;
  U32 bits{};
  const auto add_squares = [&](Pack pack, Pack& sum) __attribute__((always_inline)) {
    // `bits` records whether any square could underflow. That of a zero or a float16 cannot.
    if constexpr (!std::is_same_v<T, Half>) bits |= as<U32>(pack.low) | as<U32>(pack.high);
    sum = fma(pack, pack, sum);
  };

  const ListAhead ahead(values, chunk.bytes, chunk.next);
  const int64_t whole = round_down(chunk.bytes, step);
  // A step takes one pack from each stream or, without streams, neighbouring packs.
  const auto fetch_pack = [&](int64_t at, int i) __attribute__((always_inline)) {
    constexpr int64_t pack_bytes = step / packs;
    at = in_streams ? (at / packs) + (i * (whole / packs)) : at + (i * pack_bytes);
    TILEWRIGHT_UNROLL
    for (int64_t line = 0; line < pack_bytes; line += cache_line)
      in_streams ? prefetch(values, at + line + 512) : ahead.line(at + line);
    return load<Order::any>(values + (at / bytes_of<T>));
  };

  WidePack total{};
  for (int64_t begin = 0; begin < whole; begin += span) {
    Pack sums[4] = {};
    for (int64_t at = begin; at < min(begin + span, whole); at += step) {
      TILEWRIGHT_UNROLL
      for (int i = 0; i < packs; ++i) add_squares(fetch_pack(at, i), sums[i]);
    }
    total = total + widen((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  Pack rest{};
  for_each_pack({whole / bytes_of<T>, count}, [&](int64_t at, auto length) {
    add_squares(load<Order::any>(values + at, length), rest);
  });
  total = total + widen(rest);

  const F64 parts = (total.parts[0] + total.parts[1]) + (total.parts[2] + total.parts[3]);
  double sum = 0;
  for (int lane = 0; lane < lanes / 2; ++lane) sum += parts[lane];
  const bool may_underflow = across_lanes(bits << 1, [](U32 a, U32 b) { return a | b; })[0] != 0;
  return !may_underflow || sum >= least_trusted_sum ? sum : infinity;
}

// ---- The norm in float64

/// The magnitudes of up to `size` elements, padded with zeros.
struct Block {
  static constexpr int64_t size = 512;
  static constexpr int64_t vectors = size / (lanes / 2);

  F64 parts[vectors];

  /// Loads `count` elements from `first` on, and returns their largest magnitude.
  double fill(const Chunk& chunk, int64_t first, int64_t count) {
    if (count < size) __builtin_memset(parts, 0, sizeof parts);
    with_element_type(chunk.dtype, [&]<class T>() {
      const T* from = static_cast<const T*>(chunk.data) + first;
      if constexpr (std::is_same_v<T, double>) {
        __builtin_memcpy(parts, static_cast<const void*>(from), count * sizeof(T));
      } else {
        for_each_pack({0, count}, [&](int64_t at, auto length) {
          store_wide(reinterpret_cast<double*>(parts) + at,
                     widen(load<Order::any>(from + at, length)));
        });
      }
    });
    F64 peaks{};
    for (F64& part : parts) {
      part = as<F64>(as<U64>(part) << 1 >> 1);
      peaks = max(peaks, part);
    }
    double peak = 0;
    for (int lane = 0; lane < lanes / 2; ++lane) peak = max(peak, double{peaks[lane]});
    return peak;
  }

  /// Sums (magnitude / unit)^power. We divide, because the reciprocal of a subnormal can overflow.
  double sum_of_powers(double unit, double power) const {
    F64 sums{};
    for (const F64& part : parts) {
      F64 terms = part / unit;
      if (power == 2) {
        terms *= terms;
      } else if (power != 1) {
        for (int lane = 0; lane < lanes / 2; ++lane)
          terms[lane] = __builtin_pow(terms[lane], power);
      }
      sums += terms;
    }
    double sum = 0;
    for (int lane = 0; lane < lanes / 2; ++lane) sum += sums[lane];
    return sum;
  }
};

/// The norm of a chunk of finite values. The sum is kept in units of the largest magnitude so far,
/// so that it always stays in range.
double careful_norm(const Chunk& chunk, double power) {
  const int64_t count = chunk.bytes / size_of(chunk.dtype);
  double largest = 0;
  double sum = 0;
  Block block;
  for (int64_t at = 0; at < count; at += Block::size) {
    const double peak = block.fill(chunk, at, min(count - at, Block::size));
    if (peak > largest) {
      sum *= __builtin_pow(largest / peak, power);
      largest = peak;
    }
    if (peak > 0 && power != infinity) sum += block.sum_of_powers(largest, power);
  }
  return power == infinity ? largest : largest * __builtin_pow(sum, 1 / power);
}

double measure(const Chunk& chunk, double norm_type, Counts& counts) {
  if (norm_type == 2 && chunk.dtype != DType::float64) {
    const double sum = with_float_type(chunk.dtype, [&]<class T>() {
      return chunk.bytes >= least_bytes_for_streams ? sum_of_squares<T, true>(chunk)
                                                    : sum_of_squares<T, false>(chunk);
    });
    if (sum < infinity) return __builtin_sqrt(sum);
  }
  counts = scale(chunk, {1, 1, 1});
  if (counts.nans > 0) return __builtin_nan("");
  return counts.infs > 0 ? infinity : careful_norm(chunk, norm_type);
}

constexpr GradientKernels gradient_kernels{.measure = measure, .scale = scale};

}  // namespace
}  // namespace tilewright::finite::on_cpu

TILEWRIGHT_EXPORT_KERNELS(finite::on_cpu::gradient_kernels);
