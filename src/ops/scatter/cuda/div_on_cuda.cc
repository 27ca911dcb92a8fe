// Carries out scatter_mean_div on a GPU.
#include "cuda/call.h"
#include "ops/scatter/cuda/div_cuda_kernels.h"
#include "ops/scatter/cuda/scatter_cuda_plan.h"

namespace tilewright::scatter {

using namespace on_cuda;

void run_div(cuda::Call& call, const TensorView& src, const TensorView& count,
             const MutableTensorView& out_view) {
  cuda::throw_deferred_error();
  if (element_count(out_view) == 0) return;
  const int axes = count.rank();
  const MutableTensorView out = call.output(out_view, src.rank() - axes);
  const cuda::Rows src_rows(call.input(src, src.rank() - axes), axes);
  const cuda::Rows count_rows(call.input(count, 0), axes);
  const cuda::Rows out_rows(out, axes);

  const int64_t rows = element_count(count);
  const int64_t cols = element_count(src) / rows;
  const CudaDivPlan plan =
      make_cuda_div_plan(rows, cols, src.dtype, src_rows.is_aligned() && out_rows.is_aligned());
  const int64_t packs = cols / plan.pack;
  call.launch(plan.launch, div_kernel(src.dtype, plan.pack > 1),
              {src_rows, count_rows, out_rows, count.dtype, static_cast<int>(size_of(count.dtype)),
               packs, rows * packs});
}

}  // namespace tilewright::scatter
