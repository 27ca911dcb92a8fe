// The loading warpgroup: one thread drives the copy engine, and three warps copy the weights'
// scales.
#pragma once

#include "ops/mx/matmul/cuda/hopper/work_order.cuh"

namespace tilewright::mx::on_cuda::hopper {

inline constexpr int scale_loaders = warpgroup - warp_size;
inline constexpr int full_arrivals = scale_loaders + 1;

/// Prefetches two stages of weights while the previous kernel packs the activations. More would
/// slow the packing down. The L2 cache is coherent, so this is safe even if an earlier kernel is
/// still writing the weights. A grouped product does not yet know which weights it needs.
template <class T>
__device__ void prefetch_weights(const HopperArgs& args) {
  if (T::is_grouped(args)) return;
  const Work work = work_on<T>(args, first_tile(args));
  const int end_box = min(work.first_stage + 2, work.end_stage) * T::boxes;
  for (int box = work.first_stage * T::boxes; box < end_box; ++box) {
    tma_prefetch_l2(args.weights[0].codes, box * T::box_width, work.row, 0,
                    l2_policy(args.reads_weights_once));
  }
}

/// One thread issues all requests, in the order in which they are needed, so that a stage's
/// activations do not queue behind the weights of later stages.
template <class T>
__device__ void load_operands(const HopperArgs& args, Ring<T> ring) {
  const uint64_t policy = l2_policy(args.reads_weights_once);
  const int box_panels = args.box_tokens == T::tokens ? T::panels : 1;
  for_each_work<T>(args, [&](const Work& work) {
    // The places of missing tokens hold stale bytes, zeros or the next group's tokens. These affect
    // only sums that are never stored.
    int tokens = args.box_tokens;
    while (T::is_grouped(args) && tokens < work.tokens) tokens += args.box_tokens;
    wait_for_previous_kernel();
    for (int stage = work.first_stage; stage < work.end_stage; ++stage, ring.advance()) {
      ring.wait_until_empty();
      mbarrier_arrive_expecting(ring.full(),
                                T::scales_at - T::weights_at + (T::panels * tokens * panel_bytes));
#pragma unroll
      for (int box = 0; box < T::boxes; ++box) {
        const auto load = [&](int half) {
          const int row = (box * T::rows) + (half * T::rows / 2);
          tma_load(ring.stage() + T::weights_at + (row * T::box_width), args.weights[half].codes,
                   ((stage * T::boxes) + box) * T::box_width, work.row, work.group, ring.full(),
                   policy);
        };
        load(0);
        if (T::is_gated(args)) load(1);  // Otherwise one box holds both halves.
      }
#pragma unroll 1
      for (int panel = 0; panel < T::panels; panel += box_panels) {
#pragma unroll 1
        for (int token = 0; token < tokens; token += args.box_tokens) {
          tma_load(ring.stage() + (panel * T::panel_pitch) + (token * panel_bytes),
                   args.activations, 0, work.token + token, (stage * T::panels) + panel,
                   ring.full());
        }
      }
    }
  });
}

/// Copies a stage's scales. The copy engine cannot, because their rows may have any stride. Each
/// row is copied as the aligned words that cover it. Bytes past a row's end become zeros, so that
/// the next row's NaN cannot leak into the tail of K. Each half of the threads copies a half of the
/// tile's rows, since the halves of a gated tile come from different matrices.
template <class T>
class ScaleCopier {
 public:
  __device__ ScaleCopier(const HopperArgs& args, const Work& work, int loader)
      : thread_(loader % half_loaders) {
    const int half = loader / half_loaders;
    const int word = thread_ % T::scale_words;
    const int row =
        work.row + (T::is_gated(args) ? 0 : half * half_rows) + (thread_ / T::scale_words);
    const uint8_t* scales = scales_of(args.weights[half], work, row);
    const int skew = skew_of(scales);
    source_ = scales - skew + (4 * word);
    stride_ = args.weights[half].scale_stride;
    place_ = T::scales_at + (4 * ((half * half_rows * T::scale_words) + thread_));
    bytes_left_ = word < stage_words || skew != 0 ? args.blocks + skew - (4 * word) : 0;
    rows_left_ = args.n - row;
  }

  /// `target` is the address of the stage.
  __device__ void copy(int stage, uint32_t target) const {
    const int offset = stage * stage_words * 4;
    const int bytes = bytes_left_ - offset;
    const auto for_each_row = [&](auto copy_word) {
#pragma unroll
      for (int row = 0; row < half_rows; row += rows_at_once) {
        if (thread_ < min(rows_at_once, half_rows - row) * T::scale_words) {
          copy_word(target + place_ + (4 * row * T::scale_words),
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
  static constexpr int half_loaders = scale_loaders / 2;
  static constexpr int half_rows = T::rows / 2;
  static constexpr int stage_words = T::scale_words - 1;

  /// It is a multiple of four, so that all of a thread's rows have the same skew.
  static constexpr int rows_at_once = half_loaders / T::scale_words / 4 * 4;

  const uint8_t* source_;
  uint32_t stride_;
  uint32_t place_;
  int thread_;
  int bytes_left_;
  int rows_left_;
};

template <class T>
__device__ void load_scales(const HopperArgs& args, Ring<T> ring, int thread) {
  for_each_work<T>(args, [&](const Work& work) {
    const ScaleCopier<T> scales(args, work, thread);
    wait_for_previous_kernel();
    for (int stage = work.first_stage; stage < work.end_stage; ++stage, ring.advance()) {
      ring.wait_until_empty();
      scales.copy(stage, ring.stage());
      mbarrier_arrive_after_copies(ring.full());
    }
  });
  wait_for_copies();
}

}  // namespace tilewright::mx::on_cuda::hopper
