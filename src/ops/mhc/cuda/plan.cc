#include "ops/mhc/cuda/plan.h"

#include "ops/mhc/cuda/kernels.h"

namespace tilewright::mhc {

CudaPlan make_cuda_plan(const Shape& shape, DType dtype, bool aligned) {
  const int pack = aligned ? cuda::pack_size(dtype, shape.width) : 1;
  const int64_t threads = shape.streams > 0 ? shape.tokens * (shape.width / pack) : 0;
  return {pack, shape.streams <= max_held_streams, cuda::per_thread("post", threads, post_threads)};
}

cuda::PlanSummary CudaPlan::summary() const {
  return {op_name,
          {text("a thread takes ", counted(pack, "column"), " of all a token's streams, ",
                holds_streams ? "in registers" : "through the cache")},
          {launch}};
}

}  // namespace tilewright::mhc
