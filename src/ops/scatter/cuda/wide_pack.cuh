// Packs of eight floats, for a lane that takes 16 bytes of a 16-bit tensor and the same columns of
// a float32 one.
#pragma once

#include "cuda/pack.cuh"

namespace tilewright::scatter::on_cuda {

/// Two aligned vectors that act as one `cuda::Pack`.
struct EightFloats {
  using Element = float;
  using Vector = cuda::VectorPack<float>;

  Vector vectors[2];

  static __device__ EightFloats load(const float* from) {
    return {{Vector::load(from), Vector::load(from + 4)}};
  }

  __device__ void unpack(float (&values)[8]) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = __uint_as_float(vectors[e / 4].words[e % 4]);
  }

  static __device__ void store(float* to, const float (&values)[8]) {
    Vector::store(to, {values[0], values[1], values[2], values[3]});
    Vector::store(to + 4, {values[4], values[5], values[6], values[7]});
  }
};

/// An aligned `cuda::Pack` that may be longer than a vector.
template <class T, int count>
using WidePack =
    std::conditional_t<(sizeof(T) * count > cuda::vector_bytes), EightFloats, cuda::Pack<T, count>>;

}  // namespace tilewright::scatter::on_cuda
