// One thread's part of a tile of a row, held in registers. peeling.h defines heads and tails.
//
// Which thread holds a column depends on the tile's address, but the dot product's bits must not.
// So its order is defined by columns alone:
//
//  1. The first and the last pack's worth of columns are the *margins*, which contain any head and
//     tail. Each of those columns has a thread of its own. Rows of whole packs have no margins.
//  2. The other columns form *chains*, in which neighbours are blockDim.x packs apart. Whatever
//     the head, a chain lies at one place in the packs of one thread, which adds it up in order.
//  3. Thread t adds up, in order, the chains that it would hold if there were no head. A head puts
//     the first of those in the thread before, which starts the sum and hands it on.
#pragma once

#include "cuda/load_order.cuh"
#include "ops/softmax/cuda/softmax_cuda_kernels.h"

namespace tilewright::softmax::on_cuda {

/// The number of elements from `row` to the next address at which a pack is aligned.
template <class P>
__device__ int head_of(const typename P::Element* row) {
  return static_cast<int>((0 - reinterpret_cast<uintptr_t>(row)) % P::bytes / sizeof(*row));
}

/// The `value` of the thread before this one in a ring of blockDim.x threads, which must be a group
/// that `group_sum` accepts. A kernel may call this only once.
__device__ inline float from_previous_thread(float value) {
  const unsigned previous = (threadIdx.x == 0 ? blockDim.x : threadIdx.x) - 1;
  if (blockDim.x <= cuda::warp_size) {
    const unsigned lane = ((threadIdx.y * blockDim.x) + previous) % cuda::warp_size;
    return __shfl_sync(cuda::all_lanes, value, static_cast<int>(lane));
  }
  auto& values = cuda::block_shared<float[max_tile_threads]>();
  values[threadIdx.x] = value;
  __syncthreads();
  return values[previous];
}

template <class T, Access access, int items>
class RowTile {
 public:
  using P = std::conditional_t<access == Access::single, cuda::Pack<T, 1>,
                               cuda::VectorPack<T, access != Access::loose>>;

  /// Loads a tile of `length` columns, from a row that `is_ragged` unless it is whole packs.
  /// Without the dot product no barrier precedes the stores, so a thread loads only the columns it
  /// writes.
  __device__ RowTile(const T* dy, const T* y, int length, bool is_ragged, bool wants_dot)
      : length_(length),
        margin_(has_margins && is_ragged ? P::size : 0),
        head_(access == Access::peeled ? head_of<P>(y) : 0) {
#pragma unroll
    for (int k = 0; k < items; ++k) {
      if (has_pack(k)) {
        dy_[k] = P::load(dy + pack_col(k));
        y_[k] = P::load(y + pack_col(k));
      }
    }
    if (wants_dot ? is_in_margin() : is_in_head_or_tail()) {
      margin_dy_ = dy[margin_col()];
      margin_y_ = y[margin_col()];
    }
  }

  /// This thread's term of the dot product. The whole group must call.
  __device__ float dot(uint32_t hidden_zero) const {
    uint32_t zero = 0;
    if constexpr (access == Access::peeled && items == most_items) {
      zero = cuda::zero_once_loaded(y_, cuda::zero_once_loaded(dy_, hidden_zero));
    }
    float chains[P::size];
#pragma unroll
    for (float& chain : chains) chain = __uint_as_float(zero);
#pragma unroll
    for (int k = 0; k < items; ++k) {
      float dy[P::size];
      float y[P::size];
      dy_[k].unpack(dy);
      y_[k].unpack(y);
      const int begin = k == 0 ? margin_ - pack_col(k) : 0;
      const int end = length_ - margin_ - pack_col(k);
#pragma unroll
      for (int e = 0; e < P::size; ++e) {
        if (!has_margins || (e >= begin && e < end)) chains[e] = fmaf(dy[e], y[e], chains[e]);
      }
    }

    const int own_chains = P::size - head_;
    float sum = 0;
    if constexpr (access == Access::peeled) {
#pragma unroll
      for (int e = 1; e < P::size; ++e) {
        if (e >= own_chains) sum += chains[e];
      }
      sum = from_previous_thread(sum);
    }
#pragma unroll
    for (int e = 0; e < P::size; ++e) {
      if (e < own_chains) sum += chains[e];
    }
    return has_margins ? fmaf(cuda::widen(margin_dy_), cuda::widen(margin_y_), sum) : sum;
  }

  /// Left alone, ptxas keeps a 16-bit row unpacked across the reduction, which takes twice the
  /// registers and spills. Mixing in a zero whose value ptxas cannot know makes it unpack the row
  /// again.
  __device__ void write_gradient(T* dx, float dot, uint32_t hidden_zero) const {
#pragma unroll
    for (int k = 0; k < items; ++k) {
      if (has_pack(k)) {
        float dy[P::size];
        float y[P::size];
        mixed(dy_[k], hidden_zero).unpack(dy);
        mixed(y_[k], hidden_zero).unpack(y);
#pragma unroll
        for (int e = 0; e < P::size; ++e) dy[e] = y[e] * (dy[e] - dot);
        P::store(dx + pack_col(k), dy);
      }
    }
    if (is_in_head_or_tail()) {
      dx[margin_col()] =
          cuda::round_to<T>(cuda::widen(margin_y_) * (cuda::widen(margin_dy_) - dot));
    }
  }

 private:
  static constexpr bool has_margins = access == Access::peeled || access == Access::loose;

  static __device__ int thread() { return static_cast<int>(threadIdx.x); }

  static __device__ P mixed(P pack, uint32_t zero) {
    return P::size == 8 ? cuda::mixed_with(pack, zero) : pack;
  }

  __device__ int pack_col(int k) const {
    return head_ + (((k * static_cast<int>(blockDim.x)) + thread()) * P::size);
  }
  __device__ bool has_pack(int k) const { return pack_col(k) + P::size <= length_; }

  /// The margins' columns go to the first threads. In a short tile the two margins meet.
  __device__ int margin_col() const {
    return thread() + (thread() < margin_ ? 0 : max(length_ - (2 * margin_), 0));
  }
  __device__ bool is_in_margin() const {
    return has_margins && thread() < min(2 * margin_, length_);
  }
  __device__ bool is_in_head_or_tail() const {
    const int tail = head_ + ((length_ - head_) / P::size * P::size);
    return is_in_margin() && (margin_col() < head_ || margin_col() >= tail);
  }

  int length_;
  int margin_;
  int head_;
  P dy_[items] = {};
  P y_[items] = {};
  T margin_dy_ = {};
  T margin_y_ = {};
};

}  // namespace tilewright::softmax::on_cuda
