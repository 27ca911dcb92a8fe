// The kernels of mx_quantize and mx_dequantize. convert_kernels.h says how their threads divide a
// row.
#include "ops/mx/convert/cuda/convert_kernels.h"

#include "cuda/pack.cuh"
#include "ops/mx/format/cuda/codes.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// The row and column at which a thread's stretch starts.
__device__ Division stretch_of(int64_t thread, const ConvertedRows& rows) {
  return divide((thread >> 3) * convert_stretch, rows.padded_k);
}

/// The octets that one thread converts. An octet's eight codes make a `Word`, with the first in its
/// lowest bits.
template <class T, MXFormat format>
class Octets {
 public:
  static constexpr int bits = Element<format>::bits;
  static constexpr int block = describe(format).block;
  static constexpr int lanes_per_block = block / octet;
  using Word = std::conditional_t<bits == 4, uint32_t, uint64_t>;
  using P = VectorPack<T>;
  using Packs = P[octet / P::size];
  using Values = float[octet / P::size][P::size];

  __device__ explicit Octets(const ConvertedRows& rows) {
    const auto [row, first] = stretch_of(thread_number(), rows);
    const int64_t col = first + (threadIdx.x % 8 * octet);
    left_ = row < rows.count ? static_cast<int>(min(rows.k - col, int64_t{convert_stretch})) : 0;
    at_once_ = __all_sync(all_lanes, rows.aligned && count(convert_items - 1) == octet);
    row_ = min(row, rows.count - 1);
    values_ = row_at<T>(rows.values, row) + col;
    data_ = row_at<uint8_t>(rows.data, row) + ((col >> 3) * bits);
    scales_ = row_at<uint8_t>(rows.scale, row) + (static_cast<uint64_t>(col) / block);
  }

  /// Spare threads at the end of a launch have no octets, and return the last row.
  __device__ int64_t row() const { return row_; }

  /// Whether all the warp's octets are whole and aligned. Otherwise they move element by element.
  __device__ bool at_once() const { return at_once_; }

  __device__ int count(int item) const { return min(left_ - (item * convert_step), octet); }
  __device__ uint8_t& scale(int item) const { return scales_[item * convert_step / block]; }

  /// Values past the end of the row read as zero.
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

  int64_t row_;
  T* values_;
  uint8_t* data_;
  uint8_t* scales_;
  int left_;
  bool at_once_;
};

/// Calls `body(whole, item, values, largest)` for each of a thread's octets, with the bits of the
/// largest magnitude in its block. The whole warp must call.
template <class T, MXFormat format, class Body>
__device__ void for_each_octet(const Octets<T, format>& own, Body body) {
  using Own = Octets<T, format>;
  const auto visit = [&](auto whole, int item, const typename Own::Packs& packs) {
    constexpr int size = VectorPack<T>::size;
    float values[octet];
#pragma unroll
    for (int p = 0; p < octet / size; ++p) {
      float part[size];
      packs[p].unpack(part);
#pragma unroll
      for (int e = 0; e < size; ++e) values[(p * size) + e] = part[e];
    }
    float largest = fabsf(values[0]);
#pragma unroll
    for (int e = 1; e < octet; ++e) largest = max_or_nan(largest, fabsf(values[e]));
#pragma unroll
    for (int bit = 1; bit < Own::lanes_per_block; bit *= 2) {
      largest = max_or_nan(largest, __shfl_xor_sync(all_lanes, largest, bit));
    }
    body(whole, item, values, __float_as_uint(largest));
  };

  typename Own::Packs packs[convert_items];
  if (own.at_once()) {
#pragma unroll
    for (int item = 0; item < convert_items; ++item)
      own.template load_values<true>(item, packs[item]);
#pragma unroll
    for (int item = 0; item < convert_items; ++item) visit(std::true_type{}, item, packs[item]);
    return;
  }
#pragma unroll 1
  for (int item = 0; item < convert_items; ++item) {
    own.template load_values<false>(item, packs[0]);
    visit(std::false_type{}, item, packs[0]);
  }
}

__device__ bool is_finite(uint32_t magnitude) { return magnitude < uint32_t{float_infinity}; }

template <class T>
__device__ float nearest(float value) {
  return widen(round_to<T>(value));
}

// ---- Tensor scales

template <class T, MXFormat format>
__global__ void __launch_bounds__(convert_threads, 4)
    largest_magnitude(const __grid_constant__ QuantizeArgs args) {
  auto& of_first_matrix = block_shared<uint32_t>();
  if (threadIdx.x == 0) of_first_matrix = 0;
  __syncthreads();

  const Octets<T, format> own(args.rows);
  uint32_t largest = 0;
  for_each_octet(own, [&](auto, int, const float (&)[octet], uint32_t of_block) {
    if (is_finite(of_block)) largest = max(largest, of_block);
  });
#pragma unroll
  for (int bit = Octets<T, format>::lanes_per_block; bit < 8; bit *= 2) {
    largest = max(largest, __shfl_xor_sync(all_lanes, largest, bit));
  }

  // Atomics on one address are serialised. Most thread blocks lie within a single matrix, so they
  // combine their stretches in shared memory first, and need only one global atomic.
  const int64_t first_row = stretch_of(thread_number() - threadIdx.x, args.rows).quotient;
  const int64_t first_matrix = divide(first_row, args.matrix_rows).quotient;
  const int64_t matrix = divide(own.row(), args.matrix_rows).quotient;
  if (threadIdx.x % 8 == 0) {
    if (matrix == first_matrix) {
      atomicMax(&of_first_matrix, largest);
    } else {
      atomicMax(&args.matrices[matrix].largest, largest);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(&args.matrices[first_matrix].largest, of_first_matrix);
}

template <class T>
__global__ void tensor_scale(const __grid_constant__ TensorScaleArgs args) {
  const int64_t matrix = thread_number();
  if (matrix >= args.count) return;
  const GlobalScale global =
      choose_global_scale<T>(__uint_as_float(args.matrices[matrix].largest), args.range,
                             [](float value) { return nearest<T>(value); });
  args.matrices[matrix].global = global;
  args.tensor_scales[matrix] = 1 / global.value;
}

// ---- Quantising

/// A finite block's scale, from the bits of its largest magnitude.
template <class T, MXFormat format, ScaleType type = describe(format).scale>
struct BlockScale;

template <class T, MXFormat format>
struct BlockScale<T, format, ScaleType::e8m0> {
  __device__ BlockScale(uint32_t largest, int carry, GlobalScale /*global*/)
      : byte(max(static_cast<int>((largest + carry) >> float_mantissa_bits) -
                     Element<format>::max_exponent,
                 0)) {}

  __device__ uint32_t encode(float value) const {
    using E = Element<format>;
    const uint32_t sign = __float_as_uint(value) >> (32 - E::bits) & E::sign_bit;
    return magnitude_code<format>(value * power_of_two(scale_bias - byte)) + sign;
  }

  int byte;
};

template <class T, MXFormat format>
struct BlockScale<T, format, ScaleType::e4m3> {
  static constexpr float largest_element = largest_value(describe(format).element);

  __device__ BlockScale(uint32_t largest, int /*carry*/, GlobalScale global) {
    float wanted = __uint_as_float(largest) / largest_element;
    wanted = (global.in_float32 ? wanted : nearest<T>(wanted)) * global.value;
    byte = magnitude_code<MXFormat::e4m3>(wanted > largest_zero_scale ? wanted : zero_block_scale);
    divisor = element_value<MXFormat::e4m3>(byte) / global.value;
  }

  /// It divides exactly, because rounding ties are common and a reciprocal would move some of them
  /// to the other side.
  __device__ uint32_t encode(float value) const {
    const float scaled = value / divisor;
    return magnitude_code<format>(scaled) + (scaled < 0 ? Element<format>::sign_bit : 0);
  }

  uint32_t byte;
  float divisor;
};

template <class T, MXFormat format>
__global__ void __launch_bounds__(convert_threads, 4)
    quantize(const __grid_constant__ QuantizeArgs args) {
  using Own = Octets<T, format>;
  constexpr int nan = nan_byte(describe(format).scale);
  const Own own(args.rows);
  GlobalScale global;
  if constexpr (describe(format).has_tensor_scale) {
    global = args.matrices[divide(own.row(), args.matrix_rows).quotient].global;
  }
  for_each_octet(own, [&](auto whole, int item, const float (&values)[octet], uint32_t largest) {
    const bool finite = is_finite(largest);
    const BlockScale<T, format> scale(finite ? largest : 0, args.scale_carry, global);
    typename Own::Word word = 0;
#pragma unroll
    for (int e = 0; e < octet; ++e) {
      word += typename Own::Word{scale.encode(values[e])} << (e * Own::bits);
    }
    own.template store_codes<decltype(whole)::value>(item, finite ? word : 0);
    if (threadIdx.x % Own::lanes_per_block == 0 &&
        (decltype(whole)::value || own.count(item) > 0)) {
      own.scale(item) = finite ? scale.byte : nan;
    }
  });
}

// ---- Dequantising

template <bool whole, class T, MXFormat format>
__device__ void dequantize_octet(const Octets<T, format>& own, int item,
                                 typename Octets<T, format>::Word word, uint32_t scale,
                                 float tensor_scale) {
  constexpr int size = VectorPack<T>::size;
  typename Octets<T, format>::Values values;
#pragma unroll
  for (int e = 0; e < octet; ++e) {
    const auto code = static_cast<uint32_t>(word >> (e * Element<format>::bits));
    float value = element_value<format>(code) * block_scale_value<format>(scale);
    if constexpr (describe(format).has_tensor_scale) value *= tensor_scale;
    values[e / size][e % size] = value;
  }
  own.template store_values<whole>(item, values);
}

template <class T, MXFormat format>
__global__ void __launch_bounds__(convert_threads)
    dequantize(const __grid_constant__ DequantizeArgs args) {
  const Octets<T, format> own(args.rows);
  float tensor_scale = 1;
  if constexpr (describe(format).has_tensor_scale) {
    tensor_scale = *row_at<const float>(args.tensor_scale, own.row());
  }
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
      dequantize_octet<true>(own, item, words[item], scales[item], tensor_scale);
    }
    return;
  }
#pragma unroll 1
  for (int item = 0; item < convert_items && own.count(item) > 0; ++item) {
    dequantize_octet<false>(own, item, own.template load_codes<false>(item), own.scale(item),
                            tensor_scale);
  }
}

}  // namespace

Kernel<QuantizeArgs> largest_magnitude_kernel(DType dtype, MXFormat format) {
  return with_float_type(dtype, [&]<class T>() {
    return with_format(format, [&]<MXFormat to>() -> Kernel<QuantizeArgs> {
      if constexpr (describe(to).has_tensor_scale) {
        return entry<largest_magnitude<T, to>>();
      } else {
        return {};
      }
    });
  });
}

Kernel<TensorScaleArgs> tensor_scale_kernel(DType dtype) {
  return with_float_type(dtype, [&]<class T>() { return entry<tensor_scale<T>>(); });
}

Kernel<QuantizeArgs> quantize_kernel(DType dtype, MXFormat format) {
  return with_float_type(dtype, [&]<class T>() {
    return with_format(format, [&]<MXFormat to>() { return entry<quantize<T, to>>(); });
  });
}

Kernel<DequantizeArgs> dequantize_kernel(DType dtype, MXFormat format) {
  return with_float_type(dtype, [&]<class T>() {
    return with_format(format, [&]<MXFormat from>() { return entry<dequantize<T, from>>(); });
  });
}

}  // namespace tilewright::mx::on_cuda
