// mx_matmul on Hopper: a warpgroup loads stages with the copy engine, and the others decode weights
// in registers and multiply with wgmma.
#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/hopper/fp8_fold_decoder.cuh"
#include "ops/mx/matmul/cuda/hopper/split_k_reduction.cuh"
#include "ops/mx/matmul/cuda/hopper/stage_loaders.cuh"

namespace tilewright::mx::on_cuda {
namespace hopper {
namespace {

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

/// The offset, within a stage, of the scale of that same run.
template <class T>
__device__ uint32_t scale_offset(const HopperArgs& args, int row, int chunk, int quad_lane) {
  return T::scales_at + (((row * T::scale_words) + chunk) * 4) + scale_skew(args, row) + quad_lane;
}

/// Returns `value` through a shuffle that the assembler cannot see through, so that it keeps the
/// value in a register instead of recomputing it.
__device__ uint32_t kept(uint32_t value) { return __shfl_xor_sync(all_lanes, value, 0); }

/// Accumulates this warpgroup's chunks of every stage. Each batch of weights is decoded while the
/// previous batch is being multiplied.
template <class T, class Decoder>
__device__ void accumulate(const HopperArgs& args, const Work& work, Ring<T>& ring,
                           Decoder& decoder, Fragment<T>& fragment) {
  constexpr int own_chunks = T::chunks / T::k_groups;
  constexpr int batch_octets = 2;
  constexpr int batch_steps = batch_octets * Decoder::steps_per_octet;
  const int first_chunk = fragment.k_group * own_chunks;
  uint32_t weights_at[2];
  uint32_t scales_at[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    weights_at[r] = kept(weights_offset<T>(fragment.row + r, first_chunk, fragment.quad_lane));
    scales_at[r] = kept(scale_offset<T>(args, fragment.row + r, first_chunk, fragment.quad_lane));
  }
  const bool signals = lane_number() == 0;
  // The previous stage's `empty` barrier, which we signal once that stage's last wgmma is done.
  uint32_t previous_stage = 0;

  for (int stage = work.first_stage; stage < work.end_stage; ++stage, ring.advance()) {
    ring.wait_until_full();
#pragma unroll
    for (int i = 0; i < own_chunks; ++i) {
      uint32_t words[2][4];
      uint32_t scales[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scales[r] = load_shared_byte(ring.stage() + scales_at[r] + (4 * i));
        // Each pair of chunks is one box, in which the odd chunk is the other half of each swizzled
        // row.
        load_shared(words[r],
                    ring.stage() + (weights_at[r] ^ (i % 2 * 64)) + (i / 2 * T::rows * 128));
      }
      decoder.set_scales(scales);
      const uint64_t activations = wgmma_descriptor(
          ring.stage() + ((first_chunk + i) * (T::panels / T::chunks) * T::panel_pitch));

#pragma unroll
      for (int octet = 0; octet < 4; octet += batch_octets) {
        uint32_t a[batch_steps][4];
        decoder.decode(a, words, octet);
        pin(a);
        wgmma_fence();
#pragma unroll
        for (int s = 0; s < batch_steps; ++s) {
          const int step = (octet * Decoder::steps_per_octet) + s;  // Four steps make a panel.
          const uint64_t b = activations + (((step / 4 * T::panel_pitch) + (step % 4 * 32)) / 16);
          if constexpr (T::folded) {
            wgmma_e4m3(fragment.sums, a[s], b);
          } else {
            wgmma_bfloat16(fragment.sums, a[s], b);
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (i == 0 && octet == 0 && signals && previous_stage != 0) mbarrier_arrive(previous_stage);
      }
    }
    previous_stage = ring.empty();
  }
  wgmma_wait<0>();
  if (signals) mbarrier_arrive(previous_stage);
  pin(fragment.sums);
}

template <class T>
__device__ void multiply(const HopperArgs& args, Ring<T> ring, int warp) {
  for_each_work<T>(args, [&](const Work& work) {
    Fragment<T> fragment(warp, lane_number());
    const int row = work.row + fragment.row;
    wait_for_previous_kernel();
    auto decoder = [&] {
      if constexpr (T::folded) {
        return FoldingDecoder(args, row, ring.base + HopperTile::tables_at);
      } else {
        return ExactDecoder<hopper_weights>();
      }
    }();
    const bool adds_bias = work.rank == 0 && fragment.k_group == 0;
    float bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      bias[r] = adds_bias && row + r < args.n ? bias_of(args.result.bias, row + r) : 0.0F;
    }
    pin(fragment.sums);

    accumulate(args, work, ring, decoder, fragment);

#pragma unroll
    for (int i = 0; i < 4 * Fragment<T>::octets; ++i) {
      if constexpr (T::folded) {
        const auto* pairs =
            reinterpret_cast<const float2*>(args.fold_scales.of_tokens + work.token);
        const float2 tokens = pairs[(i / 4 * 4) + fragment.quad_lane];
        const float scale = decoder.row_scale(i / 2 % 2) * (i % 2 == 1 ? tokens.y : tokens.x);
        fragment.sums[i] = fmaf(fragment.sums[i], scale, bias[i / 2 % 2]);
      } else {
        fragment.sums[i] += bias[i / 2 % 2];
      }
    }
    if (T::k_groups > 1 || args.split_k > 1) {
      reduce_and_store(args, work, fragment, ring.base);
    } else {
      store_sums(args.result, fragment.corner(args, work), fragment.sums);
    }
  });
}

/// Calls `role(args, ring)` for the tile, or for its exact twin if the folding pass found that the
/// operands do not fit FP8. Every warp of the launch takes the same branch, so the branch may hold
/// a wgmma.
template <class T, class Role>
__device__ void on_route(const typename T::Args& args, uint32_t base, Role role) {
  if constexpr (T::folded) {
    wait_for_previous_kernel();
    if (*args.needs_exact != 0) return role(args.exact, Ring<typename T::Exact>{base});
  }
  role(args, Ring<T>{base});
}

template <class T>
__global__ void __launch_bounds__(T::threads, 1)
    product(const __grid_constant__ typename T::Args args) {
  const uint32_t base = dynamic_shared();
  // The shuffle tells the compiler that `warp` is the same in every lane.
  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  constexpr int copy_warp = T::multipliers / warp_size;

  if (warp == copy_warp && elect_one()) {
    prefetch_map(args.weights);
    prefetch_map(args.activations);
    using Longer = std::conditional_t<(T::stages > T::Exact::stages), T, typename T::Exact>;
    for (Ring<Longer> each{base}; each.parity == 0; each.advance()) {
      mbarrier_init(each.full(), full_arrivals);
      mbarrier_init(each.empty(), T::multipliers / warp_size);
    }
    mbarrier_init(base + HopperTile::reduction_barrier_at, 1);
    fence_barrier_init();
  }
  if (T::folded && threadIdx.x <= fold_depth) {
    store_shared(base + HopperTile::tables_at + (8 * threadIdx.x),
                 fold_table(static_cast<int>(threadIdx.x)));
  }
  __syncthreads();
  allow_next_kernel();

  // Large accumulators borrow registers from the loading warpgroup.
  constexpr bool borrows = T::tokens > 128;
  static_assert(!borrows || T::multipliers == 2 * warpgroup);
  if (warp >= copy_warp) {
    if constexpr (borrows) shrink_registers<56>();
    if (warp > copy_warp) {
      const int thread = static_cast<int>(threadIdx.x) - T::multipliers - warp_size;
      on_route<T>(args, base,
                  [&](const HopperArgs& route, auto ring) { load_scales(route, ring, thread); });
    } else if (elect_one()) {
      prefetch_weights<T>(args);
      on_route<T>(args, base,
                  [](const HopperArgs& route, auto ring) { load_operands(route, ring); });
    }
    __syncwarp();
    if (args.split_k > 1) cluster_sync();  // This joins the barrier in `reduce_and_store`.
  } else {
    if constexpr (borrows) grow_registers<224>();
    on_route<T>(args, base,
                [&](const HopperArgs& route, auto ring) { multiply(route, ring, warp); });
  }
}

/// `tile` must be one of the tiles whose kernel takes `Args`.
template <class Args, int index = 0>
Kernel<Args> kernel_for(int tile) {
  if constexpr (index == std::ssize(hopper_tiles)) {
    return {};
  } else {
    if constexpr (std::is_same_v<typename Tile<index>::Args, Args>) {
      if (tile == index) return entry<product<Tile<index>>>();
    }
    return kernel_for<Args, index + 1>(tile);
  }
}

}  // namespace
}  // namespace hopper

cuda::Kernel<HopperArgs> hopper_kernel(int tile) { return hopper::kernel_for<HopperArgs>(tile); }
cuda::Kernel<FoldedArgs> folded_kernel(int tile) { return hopper::kernel_for<FoldedArgs>(tile); }

}  // namespace tilewright::mx::on_cuda
