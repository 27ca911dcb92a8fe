#include "ops/mhc/sinkhorn/sinkhorn.h"

#include "cuda/call.h"
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"
#include "ops/mhc/results.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"

namespace tilewright::mhc {

void run_on_cuda(const SinkhornJob& job, const MutableTensorView& out_view,
                 const Context& context) {
  cuda::Call call(job.op(), out_view.device, context);
  const Shape shape = shape_of(job.logits);
  const int axes = job.logits.rank() - 2;
  const Output out = call.output(out_view, 2);
  call.launch(per_matrix("sinkhorn", shape), sinkhorn_kernel(job.grad.has_value()),
              {.logits = {call.input(job.logits, 2), axes},
               .grad = {staged(call, job.grad, 2), axes},
               .out = {out.view, axes},
               .dtype = job.logits.dtype,
               .streams = static_cast<int>(shape.streams),
               .tokens = shape.tokens,
               .options = job.options});
  call.finish(out);
}

}  // namespace tilewright::mhc
