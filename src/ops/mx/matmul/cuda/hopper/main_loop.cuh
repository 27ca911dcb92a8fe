// The multiplying warpgroups' loop over a tile's stages: decode weights in registers, and wgmma.
#pragma once

#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/hopper/fp8_fold_decoder.cuh"
#include "ops/mx/matmul/cuda/hopper/fragment.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// The offset, within a stage, of run `quad_lane` of `chunk` in `row`.
template <class T>
__device__ uint32_t weights_offset(uint32_t row, uint32_t chunk, uint32_t quad_lane) {
  if constexpr (T::box_width == 64) {
    return T::weights_at + (row * 64) + (quad_lane * 16);
  } else {
    return T::weights_at + (((chunk / 2 * T::rows) + row) * 128) +
           ((((chunk % 2 * 4) + quad_lane) ^ (row % 8)) * 16);
  }
}

/// The offset, within a stage, of the scales of that same run.
template <class T>
__device__ uint32_t scale_offset(uint32_t row, uint32_t chunk, uint32_t quad_lane, int skew) {
  return T::scales_at + (row * T::scale_words * 4) + skew +
         (((4 * chunk) + quad_lane) * T::run_scales);
}

/// Returns `value` through a shuffle that the assembler cannot see through, so that it keeps the
/// value in a register instead of recomputing it.
__device__ inline uint32_t kept(uint32_t value) { return __shfl_xor_sync(all_lanes, value, 0); }

/// The exact route's tensor cores add straight to a thread's sums.
template <int count>
class DirectSums {
 public:
  explicit __device__ DirectSums(float (&sums)[count]) : sums_(sums) { pin(sums_); }

  __device__ void start_stage() {}

  __device__ void add(const uint32_t (&a)[4], uint64_t b, bool /*starts_stage*/) {
    wgmma_bfloat16(sums_, a, b);
  }

  __device__ void finish() {
    wgmma_wait<0>();
    pin(sums_);
  }

 private:
  float (&sums_)[count];
};

/// FP8 tensor cores truncate their sums to about 14 bits, so a long sum that does not cancel would
/// lose a tenth of its value. They therefore sum only one stage, which is then *promoted*: added to
/// the thread's float32 sums. The other warpgroup has the tensor cores in the meantime.
template <int count>
class PromotedSums {
 public:
  explicit __device__ PromotedSums(float (&sums)[count]) : sums_(sums) { pin(of_stage_); }

  __device__ void start_stage() { promote(); }

  __device__ void add(const uint32_t (&a)[4], uint64_t b, bool starts_stage) {
    wgmma_e4m3(of_stage_, a, b, /*accumulate=*/!starts_stage);
  }

  __device__ void finish() { promote(); }

 private:
  __device__ void promote() {
    wgmma_wait<0>();
    pin(of_stage_);
#pragma unroll
    for (int i = 0; i < count; ++i) sums_[i] += of_stage_[i];
    pin(sums_);
  }

  float (&sums_)[count];
  float of_stage_[count] = {};
};

/// A thread's part in multiplying one work's stages.
template <class T>
class MainLoop {
 public:
  __device__ MainLoop(const HopperArgs& args, const Work& work, Ring<T>& ring,
                      const Fragment<T>& fragment)
      : work_(work),
        ring_(ring),
        first_chunk_(fragment.k_group * own_chunks),
        decoder_(decoder_for(args, fragment.row_in_matrix(work, 0), ring)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = fragment.row_in_stage(r);
      const int skew = skew_of(scales_of(args.weights[r], work, fragment.row_in_matrix(work, r)));
      weights_at_[r] = kept(weights_offset<T>(row, first_chunk_, fragment.quad_lane));
      scales_at_[r] = kept(scale_offset<T>(row, first_chunk_, fragment.quad_lane, skew));
    }
  }

  /// Adds this warpgroup's chunks of every stage to `totals`, whose size says how many of the
  /// tile's tokens are multiplied. Each batch of weights is decoded while the previous batch is
  /// being multiplied.
  template <int count>
  __device__ void run(float (&totals)[count]) {
    constexpr int batch_steps = batch_octets * Decoder::steps_per_octet;
    std::conditional_t<T::folded, PromotedSums<count>, DirectSums<count>> sums(totals);
    const bool signals = lane_number() == 0;
    // The previous stage's `empty` barrier, which we signal once that stage's last wgmma is done.
    uint32_t previous_stage = 0;
    const auto release_previous_stage = [&] {
      if (signals && previous_stage != 0) mbarrier_arrive(previous_stage);
    };

#pragma unroll 1
    for (int stage = work_.first_stage; stage < work_.end_stage; ++stage, ring_.advance()) {
      ring_.wait_until_full();
#pragma unroll
      for (int i = 0; i < own_chunks; ++i) {
        uint32_t words[2][4];
        load_runs(words, i);
        const uint64_t activations = wgmma_descriptor(
            ring_.stage() + ((first_chunk_ + i) * (T::panels / T::chunks) * T::panel_pitch));

#pragma unroll
        for (int octet = 0; octet < 4; octet += batch_octets) {
          const bool is_first_batch = i == 0 && octet == 0;
          uint32_t a[batch_steps][4];
          decoder_.decode(a, words, octet);
          pin(a);
          if (is_first_batch) sums.start_stage();
          wgmma_fence();
#pragma unroll
          for (int s = 0; s < batch_steps; ++s) {
            const int step = (octet * Decoder::steps_per_octet) + s;  // Four steps make a panel.
            const uint64_t b = activations + (((step / 4 * T::panel_pitch) + (step % 4 * 32)) / 16);
            sums.add(a[s], b, is_first_batch && s == 0);
          }
          wgmma_commit();
          wgmma_wait<1>();
          if (is_first_batch) release_previous_stage();
        }
      }
      previous_stage = ring_.empty();
      // If a loop has weights in flight as it repeats, ptxas reserves their registers throughout
      // the kernel. A tile can afford that for one width, and for none if it has the most threads.
      constexpr bool has_widths = T::width_step < T::tokens;
      if constexpr (has_widths && (2 * count < T::tokens || T::row_groups == 4)) wgmma_wait<0>();
    }
    sums.finish();
    release_previous_stage();
  }

 private:
  using Decoder = std::conditional_t<T::folded, FoldingDecoder, ExactDecoder<T::format>>;

  static constexpr int own_chunks = T::chunks / T::k_groups;

  /// The largest folded tile has no registers for a longer batch.
  static constexpr int batch_octets = T::folded && T::tokens > 128 ? 1 : 2;

  static __device__ Decoder decoder_for([[maybe_unused]] const HopperArgs& args,
                                        [[maybe_unused]] int row,
                                        [[maybe_unused]] const Ring<T>& ring) {
    if constexpr (T::folded) {
      return {args, row, ring.base + HopperTile::tables_at};
    } else {
      return {};
    }
  }

  /// Loads both rows' runs in this warpgroup's chunk `i`, and hands their scales to the decoder.
  __device__ void load_runs(uint32_t (&words)[2][4], int i) {
    uint32_t scales[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t scale = ring_.stage() + scales_at_[r] + (4 * i * T::run_scales);
      scales[r] = T::run_scales == 1 ? load_shared_byte(scale) : load_shared_two_bytes(scale);
      // Each pair of chunks is one box, in which the odd chunk is the other half of each swizzled
      // row.
      load_shared(words[r],
                  ring_.stage() + (weights_at_[r] ^ (i % 2 * 64)) + (i / 2 * T::rows * 128));
    }
    decoder_.set_scales(scales);
  }

  const Work& work_;
  Ring<T>& ring_;
  int first_chunk_;
  Decoder decoder_;
  uint32_t weights_at_[2];
  uint32_t scales_at_[2];
};

/// Calls `body(sums)` with zeros for the tile's least width that holds the work's tokens. A wgmma
/// names its width, so each width has a main loop of its own. Every warp of the block has the same
/// work, and so takes the same loop.
template <class T, int width = T::width_step, class Body>
__device__ void with_sums(const Work& work, Body body) {
  if constexpr (width < T::tokens) {
    if (work.tokens > width) return with_sums<T, width + T::width_step>(work, body);
  }
  float sums[width / 2] = {};
  body(sums);
}

}  // namespace tilewright::mx::on_cuda::hopper
