// How the GPU's graph kernels read and write their operands. They test the dtype as they run, so
// that a few copies of each kernel serve every tensor.
#pragma once

#include "ops/scatter/cuda/wide_pack.cuh"
#include "ops/scatter/graph/cuda/graph_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

/// One lane's `pack` columns of a tensor, as values of type `Real`.
template <class Real, int pack>
struct LaneColumns {
  const GraphRows& rows;
  DType dtype;
  bool aligned;
  int64_t col;

  /// The tests of the dtype and the alignment are outside the loads, so no load waits for another.
  template <int count>
  __device__ void load(const int (&which)[count], Real (&values)[count][pack]) const {
    if constexpr (std::is_same_v<Real, double>) {
#pragma unroll
      for (int k = 0; k < count; ++k) values[k][0] = *at<double>(which[k]);
    } else {
      with_pack_type([&]<class P>(P) {
        P packs[count];
#pragma unroll
        for (int k = 0; k < count; ++k) packs[k] = P::load(at<typename P::Element>(which[k]));
#pragma unroll
        for (int k = 0; k < count; ++k) packs[k].unpack(values[k]);
      });
    }
  }

  __device__ void store(int row, const Real (&values)[pack]) const {
    if constexpr (std::is_same_v<Real, double>) {
      *at<double>(row) = values[0];
    } else {
      with_pack_type([&]<class P>(P) { P::store(at<typename P::Element>(row), values); });
    }
  }

 private:
  template <class T>
  __device__ T* at(int row) const {
    return reinterpret_cast<T*>(rows.first + (row * rows.stride)) + col;
  }

  template <class Body>
  __device__ void with_pack_type(Body body) const {
    const auto with_alignment = [&]<class T>(T) {
      if constexpr (pack == graph_pack) {
        if (!aligned) return body(cuda::Pack<T, pack, false>{});
      }
      body(WidePack<T, pack>{});
    };
    if (dtype == DType::float16) return with_alignment(Half{});
    if (dtype == DType::bfloat16) return with_alignment(BFloat16{});
    with_alignment(float{});
  }
};

template <class Real>
inline constexpr DType dtype_of_shares =
    std::is_same_v<Real, double> ? DType::float64 : DType::float32;

/// 1 if the message wins, and otherwise 0. Multiplying by this, unlike selecting, carries a
/// gradient that is not finite to the losers too, as PyTorch does.
template <class Real>
__device__ Real wins(DType dtype, Real message, Real result) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::float16) message = cuda::widen(cuda::round_to<Half>(message));
    if (dtype == DType::bfloat16) message = cuda::widen(cuda::round_to<BFloat16>(message));
  }
  return message == result ? 1 : 0;
}

struct Link {
  int neighbour;
  int edge;
};

__device__ inline Link link_at(const Adjacency& by, int64_t position) {
  const int* words = static_cast<const int*>(by.links) + (2 * position);
  return {__ldg(words), __ldg(words + 1)};
}

__device__ inline int edge_count(const int64_t* offsets, int node) {
  return static_cast<int>(offsets[node + 1] - offsets[node]);
}

/// The node that a position belongs to, or the number of nodes for an edge that was dropped.
__device__ inline int node_at(const Adjacency& by, int64_t position) {
  int node = 0;
  for (auto end = static_cast<int>(by.nodes); node < end;) {
    const int middle = node + ((end - node) / 2);
    if (by.offsets[middle + 1] <= position) {
      node = middle + 1;
    } else {
      end = middle;
    }
  }
  return node;
}

}  // namespace tilewright::scatter::on_cuda
