// Sinkhorn's iterations on a matrix that lies across a warp's lanes.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

/// One lane's part of a matrix: two neighbouring entries of a row. The matrix is padded with zeros
/// to 4 x 4, on 8 lanes, or to 8 x 8, on all 32. The whole warp must call `forward` and `backward`.
class SinkhornLane {
 public:
  // Bits 1, 2 and 4 of the lane's number give its row, and bits 0 and 3 its pair of columns.
  __device__ SinkhornLane(int n, const MhcOptions& options)
      : lanes_(matrix_lanes(n)), steps_((2 * options.iters) - 1), eps_(options.eps) {
    const int row = (place() >> 1 & 3) | (place() >> 2 & 4);
    const int col = (place() << 1 & 2) | (place() >> 1 & 4);
    entry_ = (row * n) + col;
    count_ = row < n ? max(0, min(n - col, 2)) : 0;
  }

  __device__ int lanes() const { return lanes_; }

  /// This lane's position among the lanes of its matrix.
  __device__ int place() const { return cuda::lane_number() & (lanes_ - 1); }

  /// Which matrix this lane has, if each block of one warp takes as many as fit.
  __device__ int64_t matrix() const { return cuda::thread_number() >> (is_wide() ? 5 : 3); }

  /// Returns this lane's two entries, from `read(entry)`. Padding is zero.
  template <class Read>
  __device__ float2 gather(Read read) const {
    return {count_ > 0 ? read(entry_) : 0.0F, count_ > 1 ? read(entry_ + 1) : 0.0F};
  }

  /// Calls `write(entry, value)` for each of this lane's entries that is not padding.
  template <class Write>
  __device__ void scatter(float2 values, Write write) const {
    if (count_ > 0) write(entry_, values.x);
    if (count_ > 1) write(entry_ + 1, values.y);
  }

  __device__ float2 forward(float2 logits) const { return after(steps_, softmax(logits)); }

  /// Returns the gradient of the logits. The block must be one warp. We carry the gradient of each
  /// entry's logarithm, grad * entry, because going back through a step then needs only the step's
  /// result, and not its divisors.
  __device__ float2 backward(float2 grad, float2 logits) const {
    // Shared memory holds the results of one window of steps. With more steps than that, each
    // window is recomputed from the softmax.
    constexpr int window = 40;
    auto& results = cuda::block_shared<float2[window][cuda::warp_size]>();
    const int lane = cuda::lane_number();
    const float2 chances = softmax(logits);
    // A huge gradient is scaled down first, so that the sums on its way back cannot overflow.
    const float growth = largest_magnitude(grad) > 0x1p64F ? 0x1p64F : 1.0F;
    grad = {grad.x / growth, grad.y / growth};
    for (int end = steps_; end > 0; end -= window) {
      const int begin = max(end - window, 0);
      float2 matrix = after(begin, chances);
      for (int step = begin; step < end; ++step) {
        results[step - begin][lane] = matrix = normalised(step, matrix);
      }
      if (end == steps_) grad = {grad.x * matrix.x, grad.y * matrix.y};
      for (int step = end - 1; step >= begin; --step) {
        grad = less_product(grad, results[step - begin][lane], line_sums(step, grad));
      }
    }
    const auto share = [&](float chance) { return chance > 0 ? chance / (chance + eps_) : 0.0F; };
    grad = {grad.x * share(chances.x), grad.y * share(chances.y)};
    grad = less_product(grad, chances, row_sums(grad));
    return {grad.x * growth, grad.y * growth};
  }

 private:
  __device__ bool is_wide() const { return lanes_ == cuda::warp_size; }

  static __device__ float across(float value, int bit) {
    return __shfl_xor_sync(cuda::all_lanes, value, bit);
  }

  static __device__ float2 less_product(float2 from, float2 a, float2 b) {
    return {fmaf(-a.x, b.x, from.x), fmaf(-a.y, b.y, from.y)};
  }

  __device__ float2 padded(float2 values, float padding = 0) const {
    return {count_ > 0 ? values.x : padding, count_ > 1 ? values.y : padding};
  }

  __device__ float largest_magnitude(float2 values) const {
    float top = fmaxf(fabsf(values.x), fabsf(values.y));
    for (int bit = 1; bit < lanes_; bit *= 2) top = fmaxf(top, across(top, bit));
    return top;
  }

  __device__ float2 row_sums(float2 values) const {
    float sum = values.x + values.y;
    sum += across(sum, 1);
    if (is_wide()) sum += across(sum, 8);
    return {sum, sum};
  }

  __device__ float2 column_sums(float2 values) const {
    const auto add = [&](int bit) {
      values = {values.x + across(values.x, bit), values.y + across(values.y, bit)};
    };
    add(2);
    add(4);
    if (is_wide()) add(16);
    return values;
  }

  __device__ float2 line_sums(int step, float2 values) const {
    return step % 2 == 0 ? column_sums(values) : row_sums(values);
  }

  __device__ float2 softmax(float2 logits) const {
    logits = padded(logits, -INFINITY);
    float top = fmaxf(logits.x, logits.y);
    top = fmaxf(top, across(top, 1));
    if (is_wide()) top = fmaxf(top, across(top, 8));
    const float2 powers{expf(logits.x - top), expf(logits.y - top)};
    const float2 sums = row_sums(powers);
    return padded({powers.x / sums.x, powers.y / sums.y});
  }

  /// Runs one step. In decoding, a token waits for the whole chain of steps, so we use the fast,
  /// approximate division. The next step along the same lines undoes the error of its reciprocal.
  __device__ float2 normalised(int step, float2 matrix) const {
    const float2 sums = line_sums(step, matrix);
    return padded({__fdividef(matrix.x, sums.x + eps_), __fdividef(matrix.y, sums.y + eps_)});
  }

  __device__ float2 after(int steps, float2 chances) const {
    float2 matrix = padded({chances.x + eps_, chances.y + eps_});
#pragma unroll 2
    for (int step = 0; step < steps; ++step) matrix = normalised(step, matrix);
    return matrix;
  }

  int lanes_;
  int steps_;  ///< Steps alternate between columns and rows, starting with columns.
  float eps_;
  int entry_;
  int count_;  ///< How many of the lane's two entries are not padding.
};

}  // namespace tilewright::mhc::on_cuda
