// Carries out mhc_pre_backward on a GPU.
#include "ops/mhc/pre/pre_backward.h"

#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"
#include "ops/mhc/reduce/cuda/reduce_launches.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run_backward(cuda::Call& call, const PreBackwardInputs& inputs, const MhcPreGradients& out) {
  const PreShape shape = inputs.forward.shape();
  const int axes = inputs.forward.token_axes();
  const StagedPreBackward in(call, inputs, out);
  const CudaPreBackwardPlan plan = make_cuda_pre_backward_plan(shape);
  const Mixing mixing(in.parameters, shape.streams, inputs.forward.options);

  TokenRecords records{nullptr, nullptr, shape.tokens, mixing.streams, mixing.mixes};
  records.data = call.scratch().take<float>(shape.tokens, records.fields());
  records.term_data = call.scratch().take<double>(shape.tokens, records.term_count());
  const SplitSums out_weight =
      out.weight ? split_sums(call.scratch(), in.out_weight, plan.splits) : SplitSums{};

  const MutableTensorView absent = absent_tensor();
  const MutableTensorView dots = inputs.grad.h_in ? take_gates(call.scratch(), in.x) : absent;
  if (inputs.grad.h_in) launch_reduce_backward(call, in.grad_h_in, {in.x, absent}, {absent, dots});

  call.launch(plan.logits, logit_gradient_kernel(),
              {.projection = {in.projection, axes},
               .dots = {dots, axes},
               .x = {in.x, axes},
               .grad_h_in = {in.grad_h_in, axes},
               .grad_h_pre = {in.grad_h_pre, axes},
               .grad_h_post = {in.grad_h_post, axes},
               .grad_h_res = {in.grad_h_res, axes},
               .mixing = mixing,
               .dtype = in.x.dtype,
               .width = shape.width,
               .per_element = per_element(shape),
               .records = records});
  const bool vectors = are_vectors({in.x, in.grad_x, in.grad_h_in, in.out_x});
  call.launch(plan.streams, stream_gradient_kernel(out.x.dtype, vectors, shape.mixes),
              {.x = {in.x, axes},
               .grad_x = {in.grad_x, axes},
               .grad_h_in = {in.grad_h_in, axes},
               .out_x = {in.out_x, axes},
               .weight = {in.parameters.weight, shape.width},
               .out_weight = out_weight,
               .out_weight_vectors = Weight(in.out_weight, shape.width).vectors,
               .records = records,
               .width = shape.width,
               .split_tokens = plan.split_tokens,
               .by_streams = shape.streams,
               .strips = plan.strips});
  launch_add_splits(call, out_weight);
  call.launch({"sum_over_tokens", shape.mixes + out.scale.shape[0], token_sum_threads},
              token_sum_kernel(),
              {.records = records,
               .out_bias = static_cast<float*>(in.out_bias.data),
               .out_scale = static_cast<float*>(in.out_scale.data)});
}

}  // namespace tilewright::mhc
