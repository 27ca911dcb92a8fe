// Which tile a block takes, and how a thread's sums reach the result.
#pragma once

#include "cuda/pack.cuh"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {

struct TilePosition {
  std::uint32_t row_tile;
  std::uint32_t token_tile;
};

/// Tiles are numbered in strips of eight along the tokens, so that those in flight together share
/// weights and activations in the L2 cache.
__device__ inline TilePosition tile_position(std::uint32_t tile, std::uint32_t row_tiles,
                                             std::uint32_t token_tiles) {
  constexpr std::uint32_t strip_width = 8;
  const std::uint32_t strip = tile / (strip_width * row_tiles);
  const std::uint32_t index = tile % (strip_width * row_tiles);
  const std::uint32_t width = min(strip_width, token_tiles - (strip * strip_width));
  return {index / width, (strip * strip_width) + (index % width)};
}

__device__ inline float bias_of(const Bias& bias, int64_t row, int64_t group = 0) {
  if (bias.data == nullptr) return 0;
  return cuda::load_float(bias.data, bias.dtype, (group * bias.group_stride) + (row * bias.stride));
}

/// Where a thread's sums start in the result. They cover two adjacent weight rows, and two adjacent
/// tokens out of every eight.
struct Corner {
  int64_t token;
  int64_t row;
  int tokens_left;  ///< It is zero if the row does not exist.
  bool has_second_row;
};

template <class T>
__device__ void store_pair(T* to, float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    cuda::store_vector(to, uint2{__float_as_uint(first), __float_as_uint(second)});
  } else {
    *reinterpret_cast<std::uint32_t*>(to) = cuda::round_pair<T>(first, second);
  }
}

/// Calls `body(store)`. `store(i, sums)` writes the i-th group of four sums, skipping any outside
/// the result. The four are the first row's two tokens, and then the second row's. This form keeps
/// the tests of dtype and alignment out of the body's loop.
template <class Body>
__device__ void with_store(const Result& result, const Corner& corner, Body body) {
  const int64_t stride = result.stride;
  const auto store_with = [&](auto* to, auto write) {
    body([&](int i, float4 sums) {
      if (8 * i < corner.tokens_left) write(to + (8 * i * stride), sums.x, sums.z);
      if ((8 * i) + 1 < corner.tokens_left) write(to + (((8 * i) + 1) * stride), sums.y, sums.w);
    });
  };
  const auto store_as = [&]<class T>(T* data) {
    T* first = data + (corner.token * stride) + corner.row;
    if (result.has_pairs) {
      store_with(first, [](T* to, float a, float b) { store_pair(to, a, b); });
    } else {
      store_with(first, [&](T* to, float a, float b) {
        to[0] = cuda::round_to<T>(a);
        if (corner.has_second_row) to[1] = cuda::round_to<T>(b);
      });
    }
  };
  if (result.dtype == DType::bfloat16) {
    store_as(static_cast<BFloat16*>(result.data));
  } else if (result.dtype == DType::float16) {
    store_as(static_cast<Half*>(result.data));
  } else {
    store_as(static_cast<float*>(result.data));
  }
}

template <int count>
__device__ float4 four_of(const float (&sums)[count], int i) {
  return {sums[4 * i], sums[(4 * i) + 1], sums[(4 * i) + 2], sums[(4 * i) + 3]};
}

template <int count>
__device__ void store_sums(const Result& result, const Corner& corner, const float (&sums)[count]) {
  with_store(result, corner, [&](auto store) {
#pragma unroll
    for (int i = 0; i < count / 4; ++i) store(i, four_of(sums, i));
  });
}

}  // namespace tilewright::mx::on_cuda
