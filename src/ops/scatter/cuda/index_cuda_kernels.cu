// The GPU kernels that check an index, turn it into sort keys, and find where each segment starts.
#include "ops/scatter/cuda/checked_index.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

__device__ void check_pointer(const CheckedIndex& index, int64_t entry) {
  const auto pointer = [&](int64_t at) { return load_index(index.entries, index.is_int64, at); };
  const int64_t low = entry % index.pointers > 0 ? pointer(entry - 1) : 0;
  if (pointer(entry) < low || pointer(entry) >= index.finding.allowed.end)
    note_bad_entry(index, entry);
}

/// Finds a row's key by binary search in an indptr. Even if the indptr is invalid, the keys never
/// decrease from one row to the next.
__device__ int key_by_pointers(const CheckedIndex& index, const Sizes& sizes, int64_t list,
                               int64_t row) {
  int64_t passed = 0;
  for (int64_t end = index.pointers; passed < end;) {
    const int64_t middle = (passed + end) / 2;
    const int64_t entry = (list * index.pointers) + middle;
    const void* address = row_at<const void>(index.entries, entry);
    if ((index.is_int64 ? *static_cast<const int64_t*>(address)
                        : *static_cast<const int*>(address)) <= row) {
      passed = middle + 1;
    } else {
      end = middle;
    }
  }
  if (passed == 0 && sizes.lists == 1) return -1;
  const bool inside = passed > 0 && passed <= sizes.segments;
  return static_cast<int>(inside ? (list * sizes.segments) + passed - 1 : sizes.keys());
}

__global__ void make_keys(const __grid_constant__ KeysArgs args) {
  const Sizes& sizes = args.sizes;
  if (thread_number() < sizes.lists * args.index.pointers)
    check_pointer(args.index, thread_number());
  if (thread_number() >= sizes.entries()) return;
  const auto entry = static_cast<uint32_t>(thread_number());
  const uint32_t list = entry / static_cast<uint32_t>(sizes.length);
  const auto row = static_cast<int>(entry - (list * sizes.length));
  args.positions[entry] = row;
  if (args.index.pointers >= 0) {
    args.keys[entry] = key_by_pointers(args.index, sizes, list, row);
  } else {
    const int key = key_of(args.index, sizes, entry, list);
    args.keys[entry] = static_cast<uint32_t>(key >= 0 ? key : sizes.keys());
  }
}

/// Finds each segment's start, and the owner of each leaf. A binary search for each segment, unlike
/// a pass over the keys, costs the same however many segments are empty.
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
    if (static_cast<int>(keys[middle]) < own) {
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
    if (value >= args.index.finding.allowed.end) note_bad_entry(args.index, entry);
    largest = max(largest, value);
  }
  for (int bit = warp_size / 2; bit > 0; bit /= 2) {
    largest = max(largest, __shfl_xor_sync(all_lanes, largest, bit));
  }
  if (lane_number() == 0) atomicMax(args.size, static_cast<unsigned long long>(largest) + 1);
}

__global__ void report(const __grid_constant__ CheckedIndex index) {
  if (threadIdx.x == 0) report_bad_entry(index);
}

}  // namespace

Kernel<KeysArgs> keys_kernel() { return entry<make_keys>(); }
Kernel<OffsetsArgs> offsets_kernel() { return entry<find_offsets>(); }
Kernel<CheckedIndex> report_kernel() { return entry<report>(); }
Kernel<LargestArgs> largest_kernel() { return entry<find_largest>(); }

}  // namespace tilewright::scatter::on_cuda
