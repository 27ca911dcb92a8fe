// Carries out mhc_coefficients, mhc_pre and mhc_post_pre on a GPU.
#include "ops/mhc/pre/pre.h"

#include "ops/mhc/post/cuda/post_launches.h"
#include "ops/mhc/pre/cuda/pre_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"
#include "ops/mhc/reduce/cuda/reduce_launches.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run(cuda::Call& call, const PreJob& job) {
  const DType dtype = job.inputs.x.dtype;
  const PreShape shape = job.inputs.shape();
  const int axes = job.inputs.token_axes();
  const MhcParameters parameters = staged(call, job.inputs.parameters);
  const PreOutputs out(call, job);
  const auto post = job.post ? std::optional(staged(call, job.post->inputs)) : std::nullopt;
  const MutableTensorView new_x = job.post ? call.output(job.post->new_x, 1) : MutableTensorView();
  const TensorView x = post ? TensorView(new_x) : call.input(job.inputs.x, 1);

  const CudaPrePlan plan = make_cuda_pre_plan(shape, dtype, are_vectors({x, out.h_in}) && job.h_in);
  const bool reduces_after = job.h_in && plan.token_blocks == 1;
  const MutableTensorView h_pre =
      reduces_after && !job.out.h_pre ? take_gates(call.scratch(), x) : out.h_pre;
  auto* partials = call.scratch().take<float>(shape.tokens * plan.splits, shape.mixes + 1);
  const Weight weight(parameters.weight, shape.width);

  const bool fuses_post = post && post->h_res && shape.streams == fused_post_streams &&
                          are_vectors({post->x, post->h_out, x});
  if (post && !fuses_post) launch_post(call, *post, new_x);
  call.launch(plan.project, project_kernel(dtype, are_vectors({x})),
              {.x = {x, axes},
               .weight = weight,
               .tokens = shape.tokens,
               .width = shape.width,
               .streams = static_cast<int>(shape.streams),
               .mixes = static_cast<int>(shape.mixes),
               .round_shift = plan.round_shift,
               .split_width = plan.split_width,
               .splits = plan.splits,
               .mix_groups = plan.mix_groups,
               .partials = partials,
               .post = fuses_post ? post_args(*post, new_x) : PostArgs{}});
  call.launch(plan.coefficients, coefficient_kernel(dtype),
              {.reduce = reduce_args({x, h_pre}, out.h_in),
               .weight = weight,
               .mixing = {parameters, shape.streams, job.inputs.options},
               .partials = partials,
               .splits = static_cast<int>(plan.splits),
               .per_element = per_element(shape),
               .by_width = shape.width,
               .token_blocks = plan.token_blocks,
               .h_post = {out.h_post, axes},
               .h_res = {out.h_res, axes},
               .projection = {out.projection, axes}});
  if (reduces_after) launch_reduce(call, {x, h_pre}, out.h_in);
}

}  // namespace tilewright::mhc
