// How the GPU's general passes read and write their operands, whose dtypes they test as they run.
// A lane takes a *pack* of neighbouring columns: one, or 16 bytes of x.
#pragma once

#include "ops/scatter/cuda/pass_cuda_kernels.h"
#include "ops/scatter/cuda/wide_pack.cuh"

namespace tilewright::scatter::on_cuda {

/// One column of one batch of an operand.
class Column {
 public:
  __device__ Column(const Operand& operand, int64_t batch, int64_t col)
      : operand_(operand),
        first_(cuda::row_at<char>(operand.batches, batch) + (col * operand.size)) {}

  __device__ bool exists() const { return operand_.size > 0; }
  __device__ int element_bytes() const { return operand_.size; }
  __device__ DType dtype() const { return operand_.dtype; }
  __device__ char* at(int64_t slice) const { return first_ + (slice * operand_.stride); }

  /// Loads several slices, or ones if the operand is absent. The test of the dtype is outside the
  /// loads, so that no load waits for another.
  template <class Real, class Slice, int count>
  __device__ void load(const Slice (&slices)[count], Real (&values)[count]) const {
    const auto load_as = [&]<class T>(T) {
      T stored[count];
#pragma unroll
      for (int k = 0; k < count; ++k) stored[k] = *reinterpret_cast<const T*>(at(slices[k]));
#pragma unroll
      for (int k = 0; k < count; ++k) {
        if constexpr (std::is_class_v<T>) {
          values[k] = cuda::widen(stored[k]);
        } else {
          values[k] = stored[k];  // NOLINT(bugprone-signed-char-misuse): these are numbers
        }
      }
    };
#pragma unroll
    for (Real& value : values) value = 1;
    if (exists()) with_stored_type<Real>(load_as);
  }

  template <class Real>
  __device__ Real load(int64_t slice) const {
    Real value[1];
    load({slice}, value);
    return value[0];
  }

  template <class Real>
  __device__ void store(int64_t slice, Real value) const {
    with_stored_type<Real>([&]<class T>(T) {
      if constexpr (std::is_class_v<T>) {
        *reinterpret_cast<T*>(at(slice)) = cuda::round_to<T>(value);
      } else {
        *reinterpret_cast<T*>(at(slice)) = static_cast<T>(value);
      }
    });
  }

  /// Stores a pack that starts at this column.
  template <class Real, int pack>
  __device__ void store_pack(int64_t slice, const Real (&values)[pack]) const {
    if constexpr (pack == 1) {
      store(slice, values[0]);
    } else if constexpr (pack == 4) {
      cuda::VectorPack<float>::store(reinterpret_cast<float*>(at(slice)), values);
    } else {
      with_stored_type<Real>(
          [&]<class T>(T) { WidePack<T, pack>::store(reinterpret_cast<T*>(at(slice)), values); });
    }
  }

 private:
  template <class Real, class Body>
  __device__ void with_stored_type(Body body) const {
    const DType dtype = operand_.dtype;
    if constexpr (std::is_same_v<Real, float>) {
      if (dtype == DType::float16) return body(Half{});
      if (dtype == DType::bfloat16) return body(BFloat16{});
    } else if constexpr (std::is_integral_v<Real>) {
      if (dtype == DType::int8) return body(std::int8_t{});
      if (dtype == DType::int16) return body(std::int16_t{});
      if (dtype == DType::int32) return body(std::int32_t{});
      if (dtype == DType::uint8) return body(std::uint8_t{});
      if (dtype == DType::uint16) return body(std::uint16_t{});
      if (dtype == DType::uint32) return body(std::uint32_t{});
    }
    body(Real{});
  }

  const Operand& operand_;
  char* first_;
};

/// A lane's pack of each of `count` slices. All loads are issued before any is used, and packs stay
/// packed until then. `element_bytes` is the most that an element of the operand may have.
template <class Real, int pack, int count, int element_bytes>
class Slices {
 public:
  template <class Slice>
  __device__ Slices(const Column& column, const Slice (&slices)[count]) : column_(column) {
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      if (v * cuda::vector_bytes >= pack * column.element_bytes()) break;
#pragma unroll
      for (int k = 0; k < count; ++k) {
        bits_[k][v] = Bits::load(reinterpret_cast<const float*>(column.at(slices[k])) + (4 * v));
      }
    }
  }

  /// Gives the slices from `first` on, or ones if the operand is absent.
  template <int rows>
  __device__ void unpack(int first, Real (&values)[rows][pack]) const {
    const auto fill = [&](auto value_of) {
#pragma unroll
      for (int k = 0; k < rows; ++k) value_of(bits_[first + k], values[k]);
    };
    if (!column_.exists()) return fill(as_ones);
    if constexpr (pack == 8) {
      if (column_.dtype() == DType::float16) return fill(as_16_bits<Half>);
      if (element_bytes == 2 || column_.dtype() == DType::bfloat16) {
        return fill(as_16_bits<BFloat16>);
      }
    }
    if constexpr (element_bytes == 4) fill(as_floats);
  }

 private:
  using Bits = cuda::VectorPack<float>;
  static constexpr int vectors = pack * element_bytes / cuda::vector_bytes;

  static __device__ void as_ones(const Bits* /*bits*/, float (&values)[pack]) {
#pragma unroll
    for (float& value : values) value = 1;
  }

  template <class T>
  static __device__ void as_16_bits(const Bits* bits, float (&values)[pack]) {
    const auto& words = bits->words;
    cuda::VectorPack<T>{{words[0], words[1], words[2], words[3]}}.unpack(values);
  }

  static __device__ void as_floats(const Bits* bits, float (&values)[pack]) {
#pragma unroll
    for (int e = 0; e < pack; ++e) values[e] = __uint_as_float(bits[e / 4].words[e % 4]);
  }

  Column column_;
  Bits bits_[count][vectors] = {};
};

template <class Real, int count, int element_bytes>
class Slices<Real, 1, count, element_bytes> {
 public:
  template <class Slice>
  __device__ Slices(const Column& column, const Slice (&slices)[count]) {
    column.load(slices, values_);
  }

  template <int rows>
  __device__ void unpack(int first, Real (&values)[rows][1]) const {
#pragma unroll
    for (int k = 0; k < rows; ++k) values[k][0] = values_[first + k];
  }

 private:
  Real values_[count];
};

/// Slices of x or w, whose pack is one vector.
template <class Real, int pack, int count>
using RowSlices = Slices<Real, pack, count, cuda::vector_bytes / pack>;

/// Slices of p or q, which may be float32 beside a 16-bit x.
template <class Real, int pack, int count>
using SegmentSlices = Slices<Real, pack, count, sizeof(float)>;

}  // namespace tilewright::scatter::on_cuda
