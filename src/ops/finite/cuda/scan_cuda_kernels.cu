// The GPU kernels of non_finite_check: one for a list of dense tensors, and one for a single tensor
// that has gaps or is misaligned.
#include "ops/finite/cuda/scan_cuda_kernels.h"

#include "cuda/kernel.cuh"

namespace tilewright::finite::on_cuda {
namespace {

using namespace cuda;

/// Adding one to an exponent carries into the sign bit exactly when the exponent is all ones, as in
/// a NaN or an Inf. That works on packed words, so one loop serves every dtype.
class ExponentTest {
 public:
  __device__ explicit ExponentTest(DType dtype)
      : size_(dtype == DType::float64   ? 8
              : dtype == DType::float32 ? 4
                                        : 2),
        mask_(dtype == DType::float64   ? 0x7ff00000U
              : dtype == DType::float32 ? 0x7f800000U
              : dtype == DType::float16 ? 0x7c007c00U
                                        : 0x7f807f80U),
        even_mask_(size_ == 8 ? 0 : mask_),
        lowest_(mask_ & ~(mask_ << 1)) {}

  __device__ int element_size() const { return size_; }

  __device__ uint32_t carries(uint4 words) const {
    return carry(words.x & even_mask_) | carry(words.y & mask_) | carry(words.z & even_mask_) |
           carry(words.w & mask_);
  }

  /// Tests one element at any address, by its two highest bytes.
  __device__ uint32_t carries(const char* element) const {
    const auto* end = reinterpret_cast<const uint8_t*>(element) + size_;
    return carry(((uint32_t{end[-1]} << 24) | (uint32_t{end[-2]} << 16)) & mask_);
  }

  __device__ bool found(uint32_t carries) const { return (carries & carry(mask_)) != 0; }

 private:
  __device__ uint32_t carry(uint32_t exponents) const { return exponents + lowest_; }

  int size_;
  uint32_t mask_;
  uint32_t even_mask_;  ///< The low word of a float64 has no exponent.
  uint32_t lowest_;
};

/// Whether this lane finds a NaN or an Inf in its part of a chunk of at most `chunk_bytes`.
__device__ bool scan_chunk(const char* data, int bytes, const ExponentTest& test) {
  constexpr int items = chunk_bytes / warp_size / vector_bytes;
  const int lane = lane_number();
  const int head = min(bytes, static_cast<int>(-reinterpret_cast<uintptr_t>(data) % vector_bytes));
  const int vectors = (bytes - head) / vector_bytes;

  uint4 loaded[items] = {};
#pragma unroll
  for (int k = 0; k < items; ++k) {
    const int at = (k * warp_size) + lane;
    if (at < vectors) loaded[k] = __ldg(reinterpret_cast<const uint4*>(data + head) + at);
  }

  // Each element before the first whole vector, or after the last, gets a lane of its own.
  int edge = lane * test.element_size();
  if (edge >= head) edge += vectors * vector_bytes;
  uint32_t carries = edge < bytes ? test.carries(data + edge) : 0;
#pragma unroll
  for (const uint4& words : loaded) carries |= test.carries(words);
  return test.found(carries);
}

/// We read the flag first, so that a tensor full of NaNs does not make every warp write to it.
__device__ void raise_flag_if_any(bool found, float* flag) {
  if (__any_sync(all_lanes, found) && lane_number() == 0 && __ldcg(flag) == 0) *flag = 1;
}

template <int capacity>
__global__ void __launch_bounds__(scan_threads, 6)
    scan_list(const __grid_constant__ Table<capacity> table) {
  const uint32_t chunk = (blockIdx.x * (scan_threads / warp_size)) + (threadIdx.x / warp_size);
  if (chunk >= table.entries[table.count].first_chunk) return;

  int tensor = 0;
  for (int end = table.count; end - tensor > 1;) {
    const int middle = (tensor + end) / 2;
    (table.entries[middle].first_chunk <= chunk ? tensor : end) = middle;
  }
  const auto own = table.entries[tensor];
  const bool last = chunk + 1 == table.entries[tensor + 1].first_chunk;
  const char* data = own.data + (int64_t{chunk - own.first_chunk} * chunk_bytes);
  raise_flag_if_any(
      scan_chunk(data, last ? own.last_chunk_bytes : chunk_bytes, ExponentTest(own.dtype)),
      table.flag);
}

__global__ void __launch_bounds__(scan_threads)
    scan_strided(const __grid_constant__ StridedArgs args) {
  const ExponentTest test(args.dtype);
  const int64_t first = (int64_t{blockIdx.x} * scan_threads * StridedArgs::items) + threadIdx.x;
  const char* elements[StridedArgs::items];
#pragma unroll
  for (int k = 0; k < StridedArgs::items; ++k) {
    elements[k] =
        row_at<const char>(args.elements, min(first + (k * scan_threads), args.count - 1));
  }
  uint32_t carries = 0;
#pragma unroll
  for (const char* element : elements) carries |= test.carries(element);
  raise_flag_if_any(test.found(carries), args.flag);
}

}  // namespace

template <int capacity>
Kernel<Table<capacity>> list_kernel() {
  return entry<scan_list<capacity>>();
}

template Kernel<Table<small_table>> list_kernel<small_table>();
template Kernel<Table<large_table>> list_kernel<large_table>();

Kernel<StridedArgs> strided_kernel() { return entry<scan_strided>(); }

}  // namespace tilewright::finite::on_cuda
