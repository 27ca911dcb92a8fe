// Carries out mhc_sinkhorn and its backward pass on a GPU.
#include "ops/mhc/sinkhorn/sinkhorn.h"

#include "cuda/call.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_plan.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run(cuda::Call& call, const SinkhornJob& job, const MutableTensorView& out_view) {
  const Shape shape = shape_of(job.logits);
  const int axes = job.logits.rank() - 2;
  const MutableTensorView out = call.output(out_view, 2);
  call.launch(per_matrix("sinkhorn", shape), sinkhorn_kernel(job.grad.has_value()),
              {.logits = {call.input(job.logits, 2), axes},
               .grad = {call.optional_input(job.grad, 2), axes},
               .out = {out, axes},
               .dtype = job.logits.dtype,
               .streams = static_cast<int>(shape.streams),
               .tokens = shape.tokens,
               .options = job.options});
}

}  // namespace tilewright::mhc
