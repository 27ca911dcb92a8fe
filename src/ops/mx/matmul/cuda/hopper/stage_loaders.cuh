// The loading warpgroup: one thread drives the copy engine, and three warps copy the weights'
// scales.
#pragma once

#include "ops/mx/matmul/cuda/hopper/stage_ring.cuh"

namespace tilewright::mx::on_cuda::hopper {

inline constexpr int scale_loaders = warpgroup - warp_size;
inline constexpr int full_arrivals = scale_loaders + 1;

__device__ inline uint64_t weights_policy(const HopperArgs& args) {
  return l2_policy(/*read_once=*/args.token_tiles == 1);
}

/// Prefetches two stages of weights while the previous kernel packs the activations. More would
/// slow the packing down. The L2 cache is coherent, so this is safe even if an earlier kernel is
/// still writing the weights.
template <class T>
__device__ void prefetch_weights(const HopperArgs& args) {
  const Work work = work_on<T>(args, first_tile(args));
  const int end_box = min(work.first_stage + 2, work.end_stage) * T::boxes;
  for (int box = work.first_stage * T::boxes; box < end_box; ++box) {
    tma_prefetch_l2(args.weights, box * T::box_width, work.row, weights_policy(args));
  }
}

/// One thread issues all requests, in the order in which they are needed, so that a stage's
/// activations do not queue behind the weights of later stages.
template <class T>
__device__ void load_operands(const HopperArgs& args, Ring<T> ring) {
  const uint64_t policy = weights_policy(args);
  for_each_work<T>(args, [&](const Work& work) {
    wait_for_previous_kernel();
    for (int stage = work.first_stage; stage < work.end_stage; ++stage, ring.advance()) {
      ring.wait_until_empty();
      mbarrier_arrive_expecting(
          ring.full(), T::scales_at - T::weights_at + (T::panels * args.box_tokens * panel_bytes));
#pragma unroll
      for (int box = 0; box < T::boxes; ++box) {
        tma_load(ring.stage() + T::weights_at + (box * T::rows * T::box_width), args.weights,
                 ((stage * T::boxes) + box) * T::box_width, work.row, ring.full(), policy);
      }
      // The places of missing tokens keep stale bytes, which affect only sums that are never
      // stored.
      const int loads = args.box_tokens == T::tokens ? 1 : T::panels;
      for (int panel = 0; panel < loads; ++panel) {
        tma_load_3d(ring.stage() + (panel * T::panel_pitch), args.activations, work.token,
                    (stage * T::panels) + panel, ring.full());
      }
    }
  });
}

/// How many bytes into an aligned word a row's scales start. `row` counts from the tile's first
/// row.
__device__ inline int scale_skew(const HopperArgs& args, int row) {
  return row * args.scale_stride & 3;
}

/// Copies a stage's scales. The copy engine cannot, because their rows may have any stride. Each
/// row is copied as the aligned words that cover it. Bytes past a row's end become zeros, so that
/// the next row's NaN cannot leak into the tail of K.
template <class T>
class ScaleCopier {
 public:
  __device__ ScaleCopier(const HopperArgs& args, int first_row, int thread)
      : stride_(args.scale_stride), thread_(thread) {
    const int row = thread / T::scale_words;
    const int word = thread % T::scale_words;
    const int skew = scale_skew(args, row);
    source_ = args.scales + (int64_t{first_row + row} * args.scale_stride) - skew + (4 * word);
    bytes_left_ = word < T::chunks || skew != 0 ? args.blocks + skew - (4 * word) : 0;
    rows_left_ = args.n - first_row - row;
  }

  __device__ void copy(int stage, uint32_t target) const {
    const int offset = stage * T::chunks * 4;
    const int bytes = bytes_left_ - offset;
    const auto for_each_row = [&](auto copy_word) {
#pragma unroll
      for (int row = 0; row < T::rows; row += rows_at_once) {
        if (thread_ < min(rows_at_once, T::rows - row) * T::scale_words) {
          copy_word(target + (4 * ((row * T::scale_words) + thread_)),
                    source_ + (offset + (row * stride_)), row < rows_left_);
        }
      }
    };
    if (bytes <= 0 || bytes >= 4) {
      for_each_row([&](uint32_t to, const uint8_t* from, bool exists) {
        copy_word_or_zero_async(to, from, exists && bytes > 0);
      });
    } else {  // This word holds the row's end.
      for_each_row([&](uint32_t to, const uint8_t* from, bool exists) {
        copy_bytes_async(to, from, exists ? bytes : 0);
      });
    }
  }

 private:
  /// It is a multiple of four, so that all of a thread's rows have the same skew.
  static constexpr int rows_at_once = scale_loaders / T::scale_words / 4 * 4;

  const uint8_t* source_;
  uint32_t stride_;
  int thread_;
  int bytes_left_;
  int rows_left_;
};

template <class T>
__device__ void load_scales(const HopperArgs& args, Ring<T> ring, int thread) {
  for_each_work<T>(args, [&](const Work& work) {
    const ScaleCopier<T> scales(args, work.row, thread);
    wait_for_previous_kernel();
    for (int stage = work.first_stage; stage < work.end_stage; ++stage, ring.advance()) {
      ring.wait_until_empty();
      scales.copy(stage, ring.stage() + T::scales_at);
      mbarrier_arrive_after_copies(ring.full());
    }
  });
  wait_for_copies();
}

}  // namespace tilewright::mx::on_cuda::hopper
