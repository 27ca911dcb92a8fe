// Groups the dense tensors of a non_finite_check into launches.
#include "ops/finite/cuda/scan_cuda_plan.h"

#include "ops/finite/cuda/scan_cuda_kernels.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright::finite::on_cuda {

CudaPlan make_cuda_plan(std::span<const int64_t> tensor_bytes) {
  CudaPlan plan;
  const int64_t count = std::ssize(tensor_bytes);
  for (int64_t batch = 0; batch < ceil_div(count, large_table); ++batch) {
    const Range tensors = nth_part(batch, large_table, count);
    int64_t chunks = 0;
    for (int64_t i = tensors.begin; i < tensors.end; ++i) {
      chunks += ceil_div(tensor_bytes[static_cast<std::size_t>(i)], chunk_bytes);
    }
    plan.batches.push_back(
        {tensors, cuda::per_thread("scan", chunks * cuda::warp_size, scan_threads)});
  }
  return plan;
}

cuda::PlanSummary CudaPlan::summary() const {
  cuda::PlanSummary result{op_name,
                           {text("a warp scans ", chunk_bytes, " bytes of one tensor; a launch ",
                                 "takes up to ", large_table, " tensors")},
                           {}};
  for (const Batch& batch : batches) result.launches.push_back(batch.launch);
  return result;
}

}  // namespace tilewright::finite::on_cuda
