#include "ops/mx/convert/cuda/convert_cuda_plan.h"

#include <utility>

#include "ops/mx/convert/cuda/convert_kernels.h"

namespace tilewright::mx {

CudaConversionPlan make_cuda_conversion_plan(const char* op, int64_t rows, int64_t k, bool dense) {
  if (dense && k % block_size == 0) k *= std::exchange(rows, 1);  // so that no lanes are spare
  const int64_t threads = ceil_div(rows * round_up(k, convert_stretch), octet * convert_items);
  return {op, rows, k, cuda::per_thread("convert", threads, convert_threads)};
}

cuda::PlanSummary CudaConversionPlan::summary() const {
  return {op, {text("8 lanes take ", convert_stretch, " elements of a row")}, {launch}};
}

}  // namespace tilewright::mx
