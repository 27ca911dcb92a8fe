// The forward MX products on Hopper, dense and grouped: a warpgroup loads stages with the copy
// engine, and the others decode weights in registers and multiply with wgmma.
#include "ops/mx/matmul/cuda/hopper/main_loop.cuh"
#include "ops/mx/matmul/cuda/hopper/split_k_reduction.cuh"
#include "ops/mx/matmul/cuda/hopper/stage_loaders.cuh"

namespace tilewright::mx::on_cuda {
namespace hopper {
namespace {

template <class T>
__device__ void multiply(const HopperArgs& args, Ring<T> ring, int warp) {
  for_each_work<T>(args, [&](const Work& work) {
    Fragment<T> fragment(args, warp, lane_number());
    wait_for_previous_kernel();
    MainLoop<T> loop(args, work, ring, fragment);
    // These loads complete during the main loop. A folded tile has no registers to hold them.
    ScaleAndBias<T> scale_and_bias;
    if (!T::folded) scale_and_bias.load(args, work, fragment);
    with_sums<T>(work, [&](auto& sums) {
      loop.run(sums);
      if (T::folded) scale_and_bias.load(args, work, fragment);
      scale_and_bias.apply(args, work, sums, fragment);
    });

    if (T::k_groups > 1 || args.split_k > 1) {
      reduce_and_store(args, work, fragment, ring.base);
    } else {
      with_output(args, work, fragment, [&](auto store) {
#pragma unroll
        for (int i = 0; i < Fragment<T>::octets; ++i) store(i, four_of(fragment.sums, i));
      });
    }
  });
}

template <class T>
__device__ void load(const HopperArgs& args, Ring<T> ring, bool is_copy_warp) {
  if (!is_copy_warp) {
    load_scales(args, ring, static_cast<int>(threadIdx.x) - T::multipliers - warp_size);
  } else if (elect_one()) {
    load_operands(args, ring);
  }
  __syncwarp();
  // This joins the barrier in `reduce_and_store`, unless the cluster is a spare one.
  if (args.split_k > 1) for_each_work<T>(args, [](const Work&) { cluster_sync(); });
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
    prefetch_map(args.weights[0].codes);
    if (T::is_gated(args)) prefetch_map(args.weights[1].codes);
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

  // Large accumulators borrow registers from the loading warpgroup. Every thread starts with 168.
  constexpr bool borrows = T::tokens > 128 || T::folded;
  constexpr int borrowed = T::folded ? 64 : 56;
  static_assert(!borrows || T::multipliers == 2 * warpgroup);
  if (warp >= copy_warp) {
    if constexpr (borrows) shrink_registers<168 - (2 * borrowed)>();
    if (warp == copy_warp && elect_one()) prefetch_weights<T>(args);
    __syncwarp();
    on_route<T>(args, base,
                [&](const HopperArgs& route, auto ring) { load(route, ring, warp == copy_warp); });
  } else {
    if constexpr (borrows) grow_registers<168 + borrowed>();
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
