#include "ops/mhc/pre/pre_backward.h"

#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"
#include "ops/mhc/reduce/cuda/reduce_launches.h"
#include "ops/mhc/results.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"

namespace tilewright::mhc {

void backward_on_cuda(const PreBackwardInputs& inputs, const MhcPreGradients& out,
                      const Context& context) {
  cuda::Call call(pre_backward_name, out.x.device, context);
  const PreShape shape = inputs.forward.shape();
  const int axes = inputs.forward.token_axes();
  const StagedPreBackward in(call, inputs, out);
  const CudaPreBackwardPlan plan = make_cuda_pre_backward_plan(shape);
  const Mixing mixing(in.parameters, shape.streams, inputs.forward.options);

  TokenRecords records{nullptr, shape.tokens, mixing.streams, mixing.mixes};
  records.data = call.scratch().take<float>(shape.tokens, records.fields());
  const SplitSums out_weight =
      out.weight ? split_sums(call.scratch(), in.out_weight.view, plan.splits) : SplitSums{};

  const MutableTensorView absent = staged(call, std::optional<MutableTensorView>(), 0).view;
  const MutableTensorView dots = inputs.grad.h_in ? take_gates(call.scratch(), in.x) : absent;
  if (inputs.grad.h_in) launch_reduce_backward(call, in.grad_h_in, {in.x, absent}, {absent, dots});

  call.launch(plan.logits, logit_gradient_kernel(),
              {.projection = {in.projection, axes},
               .dots = {dots, axes},
               .grad_h_pre = {in.grad_h_pre, axes},
               .grad_h_post = {in.grad_h_post, axes},
               .grad_h_res = {in.grad_h_res, axes},
               .mixing = mixing,
               .per_element = static_cast<float>(per_element(shape)),
               .records = records});
  const bool vectors = are_vectors({in.x, in.grad_x, in.grad_h_in, in.out_x.view});
  call.launch(plan.streams, stream_gradient_kernel(out.x.dtype, vectors, shape.mixes),
              {.x = {in.x, axes},
               .grad_x = {in.grad_x, axes},
               .grad_h_in = {in.grad_h_in, axes},
               .out_x = {in.out_x.view, axes},
               .weight = {in.parameters.weight, shape.width},
               .out_weight = out_weight,
               .out_weight_vectors = Weight(in.out_weight.view, shape.width).vectors,
               .records = records,
               .width = shape.width,
               .split_tokens = plan.split_tokens,
               .by_streams = shape.streams,
               .strips = plan.strips});
  launch_add_splits(call, out_weight);
  call.launch({"sum_over_tokens", shape.mixes + out.scale.shape[0], token_sum_threads},
              token_sum_kernel(),
              {.records = records,
               .out_bias = static_cast<float*>(in.out_bias.view.data),
               .out_scale = static_cast<float*>(in.out_scale.view.data)});
  in.finish(call);
}

}  // namespace tilewright::mhc
