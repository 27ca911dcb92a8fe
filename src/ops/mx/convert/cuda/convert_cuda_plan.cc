// Sizes the launch of a conversion on a GPU.
#include "ops/mx/convert/cuda/convert_cuda_plan.h"

#include "ops/mx/convert/cuda/convert_kernels.h"

namespace tilewright::mx::on_cuda {

CudaConversionPlan make_cuda_conversion_plan(const char* op, int64_t rows, int64_t k,
                                             std::optional<int64_t> joined) {
  const int64_t count = joined.value_or(k % conversion_granule == 0 ? rows : 1);
  if (count > 1) {
    rows /= count;
    k *= count;
  }
  const int64_t threads = ceil_div(rows * round_up(k, convert_stretch), octet * convert_items);
  return {op, rows, k, cuda::per_thread("convert", threads, convert_threads)};
}

cuda::PlanSummary CudaConversionPlan::summary() const {
  return {op, {text("8 lanes take ", convert_stretch, " elements of a row")}, {launch}};
}

}  // namespace tilewright::mx::on_cuda
