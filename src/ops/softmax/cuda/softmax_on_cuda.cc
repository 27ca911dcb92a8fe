// Carries out softmax_grad_front and softmax_grad on a GPU.
#include "cuda/call.h"
#include "ops/softmax/cuda/peeling.h"
#include "ops/softmax/cuda/softmax_cuda_kernels.h"
#include "ops/softmax/cuda/softmax_cuda_plan.h"

namespace tilewright::softmax {

using namespace on_cuda;

namespace {

/// Where each sum starts.
cuda::Rows starts(const TensorView& view, int summed_axis) {
  return {permuted(view, without(all_axes(view.rank()), summed_axis)), view.rank() - 1};
}

cuda::Rows dense_floats(const float* values, int64_t count) {
  return {{values, DType::float32, {count}}, 1};
}

Access access_for(const TileArgs& args, int pack, bool in_step) {
  if (pack == 1) return Access::single;
  if (args.length % pack != 0) return in_step ? Access::peeled : Access::loose;
  const bool aligned = args.dy.is_aligned() && args.y.is_aligned() && args.dx.is_aligned();
  return aligned ? Access::aligned : Access::loose;
}

}  // namespace

void run(cuda::Call& call, const Problem& problem) {
  const bool front = problem.result == Result::front;
  const DType dtype = problem.dy.dtype;
  const CudaPlan plan = make_cuda_plan(problem.result, problem.shape, dtype, call.gpu);
  const int axis = problem.outer_axes;
  const int dense_axes = plan.along_rows ? problem.dy.rank() - axis : 0;
  const TensorView dy = call.input(problem.dy, dense_axes);
  const TensorView y = call.input(problem.y, dense_axes);
  const MutableTensorView out = call.output(problem.out, front ? 0 : dense_axes);

  TileArgs args{
      .dy = starts(dy, axis),
      .y = starts(y, axis),
      .dx = front ? cuda::Rows() : starts(out, axis),
      .sums = {},
      .count = plan.sums,
      .length = problem.shape.length,
      .splits = static_cast<unsigned>(plan.splits),
  };
  const auto run = [&](const cuda::Launch& launch, Pass pass, const cuda::Rows& sums) {
    args.sums = sums;
    if (plan.along_rows) {
      const bool in_step = are_in_step(y, dy) && (front || are_in_step(y, out));
      const Access access = access_for(args, plan.pack, in_step);
      call.launch(launch, row_kernel(dtype, access, plan.items, pass), args);
    } else {
      const int64_t dx_stride = front ? 0 : out.strides[axis];
      call.launch(launch, column_kernel(dtype),
                  {args, dy.strides[axis], y.strides[axis], dx_stride, plan.items, pass});
    }
  };

  cuda::Rows sums = front ? cuda::Rows(out, out.rank()) : cuda::Rows();
  if (plan.is_one_pass()) {
    run(plan.tiles, front ? Pass::dot : Pass::fused, sums);
  } else {
    const int64_t tiles = plan.sums * plan.splits;
    const auto* tile_sums = call.scratch().take<float>(tiles + plan.sums);
    if (!front) sums = dense_floats(tile_sums + tiles, plan.sums);
    run(plan.tiles, Pass::dot, dense_floats(tile_sums, tiles));
    call.launch(plan.merge, merge_kernel(), {tile_sums, sums, plan.sums, args.splits});
    if (!front) run(plan.apply, Pass::apply, sums);
  }
}

}  // namespace tilewright::softmax
