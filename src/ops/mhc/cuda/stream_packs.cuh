// Loads and stores for a stream of any width and alignment. A thread gets the same columns in every
// case, so alignment cannot change the order of a sum.
#pragma once

#include "cuda/pack.cuh"
#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

template <class T>
__device__ T* stream_at(const Streams& streams, int64_t token, int64_t stream = 0) {
  return cuda::row_at<T>(streams.tokens, token) + (stream * streams.stride);
}

/// Loads and stores packs of `count` elements, but touches only the `remaining` ones. The others
/// load as zeros. `whole` promises that packs are aligned and that none is partial.
template <class T, int count, bool whole>
struct Clipped {
  using Element = T;
  using Pack = cuda::Pack<T, count, whole>;
  static constexpr int size = count;
  static constexpr bool is_whole = whole;

  static __device__ Pack load(const T* from, int remaining) {
    if constexpr (whole) {
      return remaining > 0 ? Pack::load(from) : Pack{};
    } else {
      T elements[count] = {};
#pragma unroll
      for (int e = 0; e < count; ++e) {
        if (e < remaining) elements[e] = from[e];
      }
      return Pack::load(elements);
    }
  }

  static __device__ void store(T* to, int remaining, const float (&values)[count]) {
    if constexpr (whole) {
      if (remaining > 0) Pack::store(to, values);
    } else {
#pragma unroll
      for (int e = 0; e < count; ++e) {
        if (e < remaining) to[e] = cuda::round_to<T>(values[e]);
      }
    }
  }

  /// The `remaining` of the pack at `col`, clamped so that it fits an int for a row of any width.
  static __device__ int remaining_at(int64_t col, int64_t width) {
    return static_cast<int>(max(min(width - col, int64_t{count}), int64_t{0}));
  }
};

template <class T, bool whole>
using ClippedVector = Clipped<T, cuda::vector_bytes / sizeof(T), whole>;

/// Calls `body.template operator()<C>()` with a ClippedVector.
template <class Body>
auto with_clipped_vector(DType dtype, bool whole, Body body) {
  return with_float_type(dtype, [&]<class T>() {
    return whole ? body.template operator()<ClippedVector<T, true>>()
                 : body.template operator()<ClippedVector<T, false>>();
  });
}

/// Loads four columns of the weight. The weight is small beside the streams, so we test its
/// alignment at run time and do not compile a kernel for each case.
__device__ inline void load_weights(float (&values)[4], const float* from, int remaining,
                                    bool whole) {
  if (whole) {
    ClippedVector<float, true>::load(from, remaining).unpack(values);
  } else {
    ClippedVector<float, false>::load(from, remaining).unpack(values);
  }
}

}  // namespace tilewright::mhc::on_cuda
