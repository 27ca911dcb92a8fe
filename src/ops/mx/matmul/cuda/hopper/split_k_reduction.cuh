// How a block's K groups, and a cluster's blocks, add up their parts of split-K.
#pragma once

#include "ops/mx/matmul/cuda/hopper/epilogue.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// Adds up a tile's parts of K, and stores the result. Each octet of tokens is owned by one of the
/// cluster's blocks, in rotation. Every K group of every block sends its part to the owner, which
/// adds the parts in a fixed order. The parts overwrite the ring, as [owner's octet][rank][K
/// group][thread], so this must be the block's last tile.
template <class T>
__device__ void reduce_and_store(const HopperArgs& args, const Work& work,
                                 const Fragment<T>& fragment, uint32_t base) {
  constexpr int octets = Fragment<T>::octets;
  constexpr int part_threads = warpgroup * T::row_groups;
  constexpr int part_bytes = 16 * part_threads;
  static_assert((octets + max_cluster - 1) * T::k_groups * part_bytes <=
                T::stages * T::stage_bytes);
  const uint32_t barrier = base + HopperTile::reduction_barrier_at;
  const uint32_t column = base + HopperTile::header_bytes + (threadIdx.x % part_threads * 16);
  const int split_k = args.split_k;
  const int parts = split_k * T::k_groups;

  if (split_k > 1) {
    const int owned = (octets - work.rank + split_k - 1) / split_k;
    if (threadIdx.x == 0) {
      mbarrier_arrive_expecting(barrier, owned * (parts - T::k_groups) * part_bytes);
    }
    cluster_sync();  // Wait until every block's ring is idle. The loaders join this barrier too.
  } else {
    barrier_sync(1, T::multipliers);
  }
  uint32_t target = column + (((work.rank * T::k_groups) + fragment.k_group) * part_bytes);
#pragma unroll
  for (int i = 0, owner = 0; i < octets; ++i) {
    if (owner == work.rank) {
      store_shared(target, four_of(fragment.sums, i));
    } else {
      send(owner, target, four_of(fragment.sums, i), barrier);
    }
    if (++owner < split_k) continue;
    owner = 0;
    target += parts * part_bytes;
  }
  if (T::k_groups > 1) barrier_sync(1, T::multipliers);
  if (split_k > 1) mbarrier_wait(barrier, 0);

  with_output(args, work, fragment, [&](auto store) {
#pragma unroll 2
    for (int own = fragment.k_group; (own * split_k) + work.rank < octets; own += T::k_groups) {
      float total[4] = {};
#pragma unroll 1
      for (int rank = 0; rank < split_k; ++rank) {
#pragma unroll
        for (int group = 0; group < T::k_groups; ++group) {
          uint32_t part[4];
          load_shared(part, column + (((own * parts) + (rank * T::k_groups) + group) * part_bytes));
#pragma unroll
          for (int i = 0; i < 4; ++i) total[i] += __uint_as_float(part[i]);
        }
      }
      store((own * split_k) + work.rank, four_of(total, 0));
    }
  });
}

}  // namespace tilewright::mx::on_cuda::hopper
