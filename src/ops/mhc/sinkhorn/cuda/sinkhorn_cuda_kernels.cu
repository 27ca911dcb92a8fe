// The GPU kernel of mhc_sinkhorn and its backward pass. warp_sinkhorn.cuh has the arithmetic.
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"

#include "cuda/pack.cuh"
#include "ops/mhc/sinkhorn/cuda/warp_sinkhorn.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

template <bool backward>
__global__ void __launch_bounds__(warp_size) sinkhorn(const __grid_constant__ SinkhornArgs args) {
  const SinkhornLane lane(args.streams, args.options);
  const int64_t token = min(lane.matrix(), args.tokens - 1);  // spare lanes must still shuffle
  const auto read = [&](const Rows& rows, DType dtype) {
    const void* matrix = row_at<const void>(rows, token);
    return lane.gather([&](int entry) { return load_float(matrix, dtype, entry); });
  };
  const float2 logits = read(args.logits, args.dtype);
  const float2 result =
      backward ? lane.backward(read(args.grad, DType::float32), logits) : lane.forward(logits);
  if (lane.matrix() != token) return;
  void* out = row_at<void>(args.out, token);
  lane.scatter(result, [&](int entry, float value) {
    store_float(out, backward ? args.dtype : DType::float32, entry, value);
  });
}

}  // namespace

Kernel<SinkhornArgs> sinkhorn_kernel(bool backward) {
  return backward ? entry<sinkhorn<true>>() : entry<sinkhorn<false>>();
}

}  // namespace tilewright::mhc::on_cuda
