#include "ops/mhc/post/cuda/post_cuda_plan.h"

#include <algorithm>

#include "ops/mhc/post/cuda/post_backward_cuda_kernels.h"
#include "ops/mhc/post/cuda/post_cuda_kernels.h"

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

ColumnSplits split_columns(int64_t tokens, int64_t packs) {
  constexpr int64_t plenty_of_blocks = 512;
  constexpr int64_t max_rounds = 64;  // a thread sums in float32
  const int64_t threads =
      std::clamp<int64_t>(round_up(packs, cuda::warp_size), cuda::warp_size, backward_threads);
  const int64_t rounds = ceil_div(packs, threads);
  return {static_cast<int>(threads),
          std::clamp(ceil_div(plenty_of_blocks, std::max<int64_t>(tokens, 1)),
                     ceil_div(rounds, max_rounds), rounds)};
}

CudaBackwardPlan make_cuda_backward_plan(const Shape& shape, DType dtype, bool identity,
                                         bool aligned) {
  const int pack = cuda::pack_size(dtype, shape.width);
  const cuda::Packing packing = cuda::packing_of(pack, aligned);
  const bool held =
      !identity && packing == cuda::Packing::vector && shape.streams == held_backward_streams;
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

}  // namespace tilewright::mhc
