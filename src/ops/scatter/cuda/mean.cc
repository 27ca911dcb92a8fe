#include "ops/scatter/cuda/index.h"

namespace tilewright::scatter {
namespace {

void mean_by_sorting(cuda::Call& call, const CudaMeanPlan& plan, const MeanOperands& operands,
                     const CheckedIndex& index, const GatherKernels& kernels) {
  const Sizes& sizes = plan.sizes;
  const int64_t node = sizes.copies * plan.layout.width;
  auto* nodes = call.scratch().take<float>(sizes.leaves() + sizes.branches(), node);
  const GatherArgs args{operands, sort_index(call, index, plan), nodes,
                        nodes + (sizes.leaves() * node), plan.team};
  call.launch(plan.leaves, kernels.leaves, args);
  call.launch(plan.branches, kernels.branches, args);
  call.launch(plan.segments, kernels.segments, args);
}

void mean_by_atomics(cuda::Call& call, const CudaMeanPlan& plan, const MeanOperands& operands,
                     CheckedIndex index, const AtomicKernels& kernels) {
  const int64_t keys = plan.sizes.keys();
  const int64_t sums = plan.sizes.copies * keys * plan.layout.width;
  constexpr int64_t header = 64;  // keeps rows of sums on whole cache lines
  auto* words = call.scratch().take<float>(header + sums + keys);
  call.zero(words, (header + sums + keys) * bytes_of<float>);
  index.first_bad = reinterpret_cast<unsigned long long*>(words);
  const AtomicArgs args{operands, index, words + header,
                        reinterpret_cast<std::int32_t*>(words + header + sums)};
  call.launch(plan.add, kernels.add, args);
  call.launch(plan.divide, kernels.divide, args);
}

}  // namespace

void mean_on_cuda(const Problem& problem, const Context& context) {
  cuda::throw_deferred_error();
  cuda::Call call(mean_name, problem.out.device, context);
  const int axis = problem.batch_axes;
  const int row_axes = problem.src.rank() - axis - 1;
  const DType dtype = problem.src.dtype;
  const TensorView src = call.input(problem.src, row_axes);
  const Output out = call.output(problem.out, row_axes, problem.options.include_out);
  const bool aligned =
      cuda::Rows(src, axis + 1).is_aligned() && cuda::Rows(out.view, axis + 1).is_aligned();

  const int64_t lists = problem.index.rank() == 1 ? 1 : problem.shape.batches;
  const CudaMeanPlan plan =
      make_cuda_mean_plan(problem.shape, lists, dtype, problem.options.deterministic, aligned);
  const MeanOperands operands{
      .sizes = plan.sizes,
      .layout = plan.layout,
      .src = {src, axis},
      .out = {out.view, axis},
      .src_stride = src.strides[axis],
      .out_stride = out.view.strides[axis],
      .include_out = problem.options.include_out,
  };
  const CheckedIndex index = checked_index(call, problem);
  if (plan.atomic) {
    mean_by_atomics(call, plan, operands, index, atomic_kernels(dtype, plan.pack));
  } else {
    mean_by_sorting(call, plan, operands, index,
                    gather_kernels(dtype, cuda::packing_of(plan.pack, aligned)));
  }
  call.finish(out);
}

}  // namespace tilewright::scatter
