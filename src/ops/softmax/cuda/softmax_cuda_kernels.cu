// The GPU kernels of softmax_grad_front and softmax_grad: one for sums along rows, one for sums
// down columns, and one that merges the sums of tiles.
#include "ops/softmax/cuda/softmax_cuda_kernels.h"

#include "ops/softmax/cuda/row_tile.cuh"

namespace tilewright::softmax::on_cuda {
namespace {

using namespace cuda;

/// Sums `value` over the blocks of a cluster. Each block writes its value to all its peers, so that
/// no block has to stay alive for the others to read from it.
__device__ float cluster_sum(float value, unsigned rank, unsigned blocks) {
  auto& block_sums = block_shared<float[max_cluster]>();
  cluster_wait();
  if (threadIdx.x < blocks) *in_peer(&block_sums[rank], threadIdx.x) = value;
  cluster_arrive();
  cluster_wait();
  const unsigned peer = threadIdx.x % max_cluster;
  return lane_sum(peer < blocks ? block_sums[peer] : 0.0F, max_cluster);
}

/// blockDim.x threads hold a tile of a row in registers, from the dot product to the result.
template <class T, Access access, int items, Pass pass>
__global__ void __launch_bounds__(max_tile_threads, items == most_items ? 1 : 2)
    along_rows(const __grid_constant__ TileArgs args) {
  using Tile = RowTile<T, access, items>;

  // A block may write to a peer only once the peer is running. Each block announces itself now, so
  // that the wait in `cluster_sum` is already over when it gets there.
  const bool clustered = pass == Pass::fused && args.splits > 1;
  if (clustered) cluster_arrive_relaxed();

  // Groups of threads that have no row must still take part in the shuffles.
  const unsigned split = blockIdx.x % args.splits;
  const int64_t own_row = (int64_t{blockIdx.x / args.splits} * blockDim.y) + threadIdx.y;
  const bool live = own_row < args.count;
  const int64_t row = live ? own_row : 0;
  const int64_t full_length = blockDim.x * items * Tile::P::size;
  const int64_t first = split * full_length;
  const auto length = static_cast<int>(live ? min(args.length - first, full_length) : 0);
  const Tile tile(row_at<const T>(args.dy, row) + first, row_at<const T>(args.y, row) + first,
                  length, args.length % Tile::P::size != 0, pass != Pass::apply);

  // The shift is signed, so that ptxas can know none of the zero's bits.
  const auto hidden_zero = static_cast<uint32_t>(pass == Pass::fused ? args.length >> 63 : 0);
  float dot = 0;
  if constexpr (pass == Pass::apply) {
    dot = *row_at<const float>(args.sums, row);
  } else {
    dot = group_sum(tile.dot(hidden_zero));
    if (clustered) dot = cluster_sum(dot, split, args.splits);
  }

  if constexpr (pass == Pass::dot) {
    if (threadIdx.x == 0 && live) *row_at<float>(args.sums, (row * args.splits) + split) = dot;
  } else {
    tile.write_gradient(row_at<T>(args.dx, row) + first, dot, hidden_zero);
  }
}

/// The sum over the threads that share threadIdx.x.
__device__ float column_sum(float value) {
  auto& sums = block_shared<float[column_threads]>();
  const unsigned own = (threadIdx.y * blockDim.x) + threadIdx.x;
  sums[own] = value;
  __syncthreads();
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y < half) sums[own] += sums[own + (half * blockDim.x)];
    __syncthreads();
  }
  return sums[threadIdx.x];
}

/// Neighbouring lanes take neighbouring sums, and blockDim.y threads take turns along each sum. The
/// fused pass reads its inputs twice, the second time from the cache.
template <class T>
__global__ void __launch_bounds__(column_threads)
    down_columns(const __grid_constant__ ColumnArgs args) {
  const TileArgs& tiles = args.tiles;
  const unsigned strips = gridDim.x / tiles.splits;
  const unsigned split = blockIdx.x / strips;
  const int64_t own_column = (int64_t{blockIdx.x % strips} * blockDim.x) + threadIdx.x;
  const bool live = own_column < tiles.count;
  const int64_t column = live ? own_column : 0;
  const int64_t tile_length = int64_t{args.items} * blockDim.y;
  const int64_t begin = (split * tile_length) + threadIdx.y;
  const int64_t end = live ? min((split + 1) * tile_length, tiles.length) : 0;
  const T* dy = row_at<const T>(tiles.dy, column);
  const T* y = row_at<const T>(tiles.y, column);

  // Loads go in batches, since the compiler must assume that a store changes dy.
  constexpr int batch = 8;
  const auto for_each_pair = [&](auto visit) {
    for (int64_t at = begin; at < end; at += batch * blockDim.y) {
      T dy_values[batch] = {};
      T y_values[batch] = {};
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        const int64_t i = at + (k * blockDim.y);
        if (i < end) {
          dy_values[k] = dy[i * args.dy_stride];
          y_values[k] = y[i * args.y_stride];
        }
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        const int64_t i = at + (k * blockDim.y);
        if (i < end) visit(i, widen(dy_values[k]), widen(y_values[k]));
      }
    }
  };

  float dot = 0;
  if (args.pass == Pass::apply) {
    dot = *row_at<const float>(tiles.sums, column);
  } else {
    for_each_pair([&](int64_t, float a, float b) { dot = fmaf(a, b, dot); });
    dot = column_sum(dot);
  }
  if (args.pass != Pass::dot) {
    T* dx = row_at<T>(tiles.dx, column);
    for_each_pair(
        [&](int64_t i, float a, float b) { dx[i * args.dx_stride] = round_to<T>(b * (a - dot)); });
  } else if (threadIdx.y == 0 && live) {
    *row_at<float>(tiles.sums, (column * tiles.splits) + split) = dot;
  }
}

__global__ void merge(const __grid_constant__ MergeArgs args) {
  const int64_t row = (int64_t{blockIdx.x} * blockDim.y) + threadIdx.y;
  double sum = 0;  // float64, since on a very long row a thread adds thousands of tiles
  for (unsigned split = threadIdx.x; split < args.splits && row < args.count; split += blockDim.x) {
    sum += args.tile_sums[(row * args.splits) + split];
  }
  const float total = group_sum(static_cast<float>(sum));
  if (threadIdx.x == 0 && row < args.count) *row_at<float>(args.sums, row) = total;
}

template <class T, Access access, int items>
Kernel<TileArgs> summing_kernel(Pass pass) {
  if (pass == Pass::dot) return entry<along_rows<T, access, items, Pass::dot>>();
  return entry<along_rows<T, access, items, Pass::fused>>();
}

template <class T, Access access>
Kernel<TileArgs> packed_kernel(int items, Pass pass) {
  if (pass == Pass::apply) return entry<along_rows<T, access, usual_items, Pass::apply>>();
  if (items == few_items) return summing_kernel<T, access, few_items>(pass);
  if (items == usual_items) return summing_kernel<T, access, usual_items>(pass);
  return entry<along_rows<T, access, most_items, Pass::fused>>();
}

}  // namespace

Kernel<TileArgs> row_kernel(DType dtype, Access access, int items, Pass pass) {
  return with_float_type(dtype, [&]<class T>() {
    if (access == Access::aligned) return packed_kernel<T, Access::aligned>(items, pass);
    if (access == Access::peeled) return packed_kernel<T, Access::peeled>(items, pass);
    if (access == Access::loose) return packed_kernel<T, Access::loose>(items, pass);
    return summing_kernel<T, Access::single, usual_items>(pass);
  });
}

Kernel<ColumnArgs> column_kernel(DType dtype) {
  return with_float_type(dtype, [&]<class T>() { return entry<down_columns<T>>(); });
}

Kernel<MergeArgs> merge_kernel() { return entry<merge>(); }

}  // namespace tilewright::softmax::on_cuda
