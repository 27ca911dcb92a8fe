// Chooses the kernels and launches of mhc_post and its backward pass on a GPU.
#include "ops/mhc/post/cuda/post_cuda_plan.h"

#include "ops/mhc/cuda/column_plan.h"
#include "ops/mhc/cuda/stream_rows.h"
#include "ops/mhc/post/cuda/post_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

CudaPostPlan make_cuda_post_plan(const Shape& shape, DType dtype, bool aligned) {
  const int pack = aligned ? cuda::pack_size(dtype, shape.width) : 1;
  const int64_t threads = shape.streams > 0 ? shape.tokens * (shape.width / pack) : 0;
  return {pack, shape.streams <= max_held_streams, cuda::per_thread("post", threads, post_threads)};
}

cuda::PlanSummary CudaPostPlan::summary() const {
  return {post_name,
          {text("a thread takes ", counted(pack, "column"), " of all a token's streams, ",
                holds_streams ? "in registers" : "through the cache")},
          {launch}};
}

CudaPostBackwardPlan make_cuda_post_backward_plan(const Shape& shape, DType dtype, bool identity,
                                                  bool aligned) {
  const int pack = cuda::pack_size(dtype, shape.width);
  const cuda::Packing packing = cuda::packing_of(pack, aligned);
  const bool held =
      packing == cuda::Packing::vector && shape.streams > 0 && shape.streams <= max_held_streams;
  const int64_t weights = (identity ? 1 : shape.streams + 1) * shape.streams;

  const auto [threads, splits] = split_columns(shape.tokens, shape.width / pack);
  const int64_t blocks = shape.tokens * splits * (held ? 1 : shape.streams + 1);
  return {
      packing,
      held,
      weights,
      splits,
      {"backward", blocks, threads},
      cuda::per_thread("merge_splits", splits == 1 ? 0 : shape.tokens * weights, backward_threads)};
}

}  // namespace tilewright::mhc::on_cuda
