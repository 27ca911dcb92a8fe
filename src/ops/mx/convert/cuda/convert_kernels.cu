#include "ops/mx/convert/cuda/convert_kernels.h"

#include "cuda/pack.cuh"
#include "ops/mx/format/cuda/codes.cuh"

namespace tilewright::mx {
namespace {

using namespace cuda;

/// A thread's octets. Eight codes make a `Word`, with the first in its lowest bits.
template <class T, MXFormat format>
class Octets {
 public:
  static constexpr int bits = Element<format>::bits;
  using Word = std::conditional_t<bits == 4, uint32_t, uint64_t>;
  using P = VectorPack<T>;
  using Packs = P[octet / P::size];
  using Values = float[octet / P::size][P::size];

  __device__ explicit Octets(const ConvertArgs& args) {
    const auto [row, first] = divide((thread_number() >> 3) * convert_stretch, args.padded_k);
    const int64_t col = first + (threadIdx.x % 8 * octet);
    left_ = row < args.rows ? static_cast<int>(min(args.k - col, int64_t{convert_stretch})) : 0;
    at_once_ = __all_sync(all_lanes, args.aligned && count(convert_items - 1) == octet);
    values_ = row_at<T>(args.values, row) + col;
    data_ = row_at<uint8_t>(args.data, row) + ((col >> 3) * bits);
    scales_ = row_at<uint8_t>(args.scale, row) + (col >> 5);
  }

  /// Whether all the warp's octets are whole and aligned. Otherwise they move element by element.
  __device__ bool at_once() const { return at_once_; }

  __device__ int count(int item) const { return min(left_ - (item * convert_step), octet); }
  __device__ uint8_t& scale(int item) const { return scales_[item * convert_step / block_size]; }

  /// Values that do not exist are zero.
  template <bool whole>
  __device__ void load_values(int item, Packs& packs) const {
    const T* from = values_ + (item * convert_step);
#pragma unroll
    for (int p = 0; p < octet / P::size; ++p)
      packs[p] = whole ? P::load(from + (p * P::size)) : P{};
#pragma unroll
    for (int e = 0; e < (whole ? 0 : octet); ++e) {
      constexpr int per_word = P::size / 4;
      const uint32_t value = e < count(item) ? Pack<T, 1>::load(from + e).words[0] : 0;
      packs[e / P::size].words[e % P::size / per_word] |= value << (e % per_word * 16);
    }
  }

  template <bool whole>
  __device__ void store_values(int item, const Values& values) const {
    T* to = values_ + (item * convert_step);
#pragma unroll
    for (int e = 0; e < octet; e += whole ? P::size : 1) {
      if constexpr (whole) {
        P::store(to + e, values[e / P::size]);
      } else if (e < count(item)) {
        to[e] = round_to<T>(values[e / P::size][e % P::size]);
      }
    }
  }

  template <bool whole>
  __device__ Word load_codes(int item) const {
    if constexpr (whole) return *reinterpret_cast<const Word*>(codes(item));
    Word word = 0;
#pragma unroll
    for (int i = 0; i < bits; ++i) {
      if (8 * i < count(item) * bits) word |= Word{codes(item)[i]} << (8 * i);
    }
    return word;
  }

  template <bool whole>
  __device__ void store_codes(int item, Word word) const {
    if constexpr (whole) *reinterpret_cast<Word*>(codes(item)) = word;
#pragma unroll
    for (int i = 0; i < (whole ? 0 : bits); ++i) {
      if (8 * i < count(item) * bits) codes(item)[i] = static_cast<uint8_t>(word >> (8 * i));
    }
  }

 private:
  __device__ uint8_t* codes(int item) const { return data_ + (item * convert_step / octet * bits); }

  T* values_;
  uint8_t* data_;
  uint8_t* scales_;
  int left_;
  bool at_once_;
};

/// The whole warp must call.
template <bool whole, class T, MXFormat format>
__device__ void quantize_octet(const Octets<T, format>& own, int item,
                               const typename Octets<T, format>::Packs& packs, int scale_carry) {
  using E = Element<format>;
  using Word = typename Octets<T, format>::Word;
  constexpr int size = VectorPack<T>::size;
  typename Octets<T, format>::Values values;
#pragma unroll
  for (int p = 0; p < octet / size; ++p) packs[p].unpack(values[p]);

  float magnitude = fabsf(values[0][0]);
#pragma unroll
  for (int e = 1; e < octet; ++e)
    magnitude = max_or_nan(magnitude, fabsf(values[e / size][e % size]));
  magnitude = max_or_nan(magnitude, __shfl_xor_sync(all_lanes, magnitude, 1));
  magnitude = max_or_nan(magnitude, __shfl_xor_sync(all_lanes, magnitude, 2));
  const uint32_t largest = __float_as_uint(magnitude);
  const bool finite = largest < 0x7f800000U;
  const auto exponent = static_cast<int>((largest + scale_carry) >> float_mantissa_bits);
  const int scale = finite ? max(exponent - E::max_exponent, 0) : 0;

  const float factor = power_of_two(scale_bias - scale);
  Word word = 0;
#pragma unroll
  for (int e = 0; e < octet; ++e) {
    const float value = values[e / size][e % size];
    const uint32_t sign = __float_as_uint(value) >> (32 - E::bits) & E::sign_bit;
    word += Word{magnitude_code<format>(value * factor) + sign} << (e * E::bits);
  }
  own.template store_codes<whole>(item, finite ? word : 0);
  if (threadIdx.x % 4 == 0 && (whole || own.count(item) > 0)) {
    own.scale(item) = finite ? scale : nan_scale;
  }
}

template <class T, MXFormat format>
__global__ void __launch_bounds__(convert_threads, 4)
    quantize(const __grid_constant__ ConvertArgs args) {
  const Octets<T, format> own(args);
  typename Octets<T, format>::Packs packs[convert_items];
  if (own.at_once()) {
#pragma unroll
    for (int item = 0; item < convert_items; ++item)
      own.template load_values<true>(item, packs[item]);
#pragma unroll
    for (int item = 0; item < convert_items; ++item) {
      quantize_octet<true>(own, item, packs[item], args.scale_carry);
    }
    return;
  }
#pragma unroll 1
  for (int item = 0; item < convert_items; ++item) {
    own.template load_values<false>(item, packs[0]);
    quantize_octet<false>(own, item, packs[0], args.scale_carry);
  }
}

template <bool whole, class T, MXFormat format>
__device__ void dequantize_octet(const Octets<T, format>& own, int item,
                                 typename Octets<T, format>::Word word, uint32_t scale) {
  constexpr int size = VectorPack<T>::size;
  typename Octets<T, format>::Values values;
#pragma unroll
  for (int e = 0; e < octet; ++e) {
    const auto code = static_cast<uint32_t>(word >> (e * Element<format>::bits));
    values[e / size][e % size] = element_value<format>(code) * scale_value(scale);
  }
  own.template store_values<whole>(item, values);
}

template <class T, MXFormat format>
__global__ void __launch_bounds__(convert_threads)
    dequantize(const __grid_constant__ ConvertArgs args) {
  const Octets<T, format> own(args);
  if (own.at_once()) {
    typename Octets<T, format>::Word words[convert_items];
    uint32_t scales[convert_items];
#pragma unroll
    for (int item = 0; item < convert_items; ++item) {
      words[item] = own.template load_codes<true>(item);
      scales[item] = own.scale(item);
    }
#pragma unroll
    for (int item = 0; item < convert_items; ++item) {
      dequantize_octet<true>(own, item, words[item], scales[item]);
    }
    return;
  }
#pragma unroll 1
  for (int item = 0; item < convert_items && own.count(item) > 0; ++item) {
    dequantize_octet<false>(own, item, own.template load_codes<false>(item), own.scale(item));
  }
}

}  // namespace

Kernel<ConvertArgs> quantize_kernel(DType dtype, MXFormat format) {
  return with_float_type(dtype, [&]<class T>() {
    return with_format(format, [&]<MXFormat to>() { return entry<quantize<T, to>>(); });
  });
}

Kernel<ConvertArgs> dequantize_kernel(DType dtype, MXFormat format) {
  return with_float_type(dtype, [&]<class T>() {
    return with_format(format, [&]<MXFormat from>() { return entry<dequantize<T, from>>(); });
  });
}

}  // namespace tilewright::mx
