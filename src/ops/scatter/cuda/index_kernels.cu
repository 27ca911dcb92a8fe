#include "ops/scatter/cuda/index.cuh"

namespace tilewright::scatter {
namespace {

using namespace cuda;

__global__ void make_keys(const __grid_constant__ KeysArgs args) {
  if (thread_number() >= args.sizes.entries()) return;
  const auto entry = static_cast<uint32_t>(thread_number());
  const auto length = static_cast<uint32_t>(args.sizes.length);
  const int key = key_of(args.index, args.sizes, entry, entry / length);
  args.keys[entry] = static_cast<uint32_t>(key >= 0 ? key : args.sizes.keys());
  args.positions[entry] = static_cast<int>(entry % length);
}

/// A search for each segment, unlike a pass over the keys, costs the same however many are empty.
__global__ void find_offsets(const __grid_constant__ OffsetsArgs args) {
  const int64_t own = thread_number();
  const uint32_t* keys = args.sorted_keys;
  if (own == 0) report_bad_entry(args.index);
  if (own < args.sizes.leaves()) {
    const uint32_t key = keys[own * tree_fan];
    const bool whole = key < args.sizes.keys() && key == keys[((own + 1) * tree_fan) - 1];
    args.sorted.owners[own] = whole ? static_cast<int>(key) : -1;
  }
  if (own > args.sizes.keys()) return;
  int begin = 0;
  for (auto end = static_cast<int>(args.sizes.entries()); begin < end;) {
    const int middle = begin + ((end - begin) / 2);
    if (keys[middle] < own) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  args.sorted.offsets[own] = begin;
}

__global__ void find_largest(const __grid_constant__ LargestArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x * LargestArgs::items) + threadIdx.x;
  long long largest = -1;
  for (int k = 0; k < LargestArgs::items; ++k) {
    const int64_t entry = first + (k * blockDim.x);
    if (entry >= args.count) break;
    const long long value = load_index(args.index.entries, args.index.is_int64, entry);
    if (value >= args.index.finding.limit) note_bad_entry(args.index, entry);
    largest = max(largest, value);
  }
  for (int bit = warp_size / 2; bit > 0; bit /= 2) {
    largest = max(largest, __shfl_xor_sync(all_lanes, largest, bit));
  }
  if (lane_number() == 0) atomicMax(args.size, static_cast<unsigned long long>(largest) + 1);
}

}  // namespace

Kernel<KeysArgs> keys_kernel() { return entry<make_keys>(); }
Kernel<OffsetsArgs> offsets_kernel() { return entry<find_offsets>(); }
Kernel<LargestArgs> largest_kernel() { return entry<find_largest>(); }

}  // namespace tilewright::scatter
