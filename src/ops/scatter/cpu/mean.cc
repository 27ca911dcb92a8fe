#include "ops/scatter/cpu/mean.h"

namespace tilewright::scatter {

bool mean_on_cpu(const Problem& problem, const Context& context) {
  cpu::Call call(context);
  const Shape& shape = problem.shape;
  const TensorView index = call.input(problem.index, problem.index.rank());
  const IndexFacts facts = survey_index(call, index);
  if (facts.any_negative || facts.largest >= shape.segments) return false;
  if (element_count(problem.out) == 0) return true;

  const MeanPlan plan = make_mean_plan(
      shape, problem.src.dtype, facts.sorted,
      call.hardware(byte_count(problem.src) + byte_count(index) + byte_count(problem.out)));
  const bool tables = plan.method == MeanPlan::Method::tables;
  const int axis = problem.batch_axes;
  const int dense_axes =
      problem.src.rank() - axis - (shape.width <= MeanPlan::max_narrow_width ? 0 : 1);
  const TensorView src = call.input(problem.src, dense_axes);
  const Output out = call.output(problem.out, dense_axes, problem.options.include_out);
  const MeanJob job{
      .plan = plan,
      .dtype = src.dtype,
      .src = Rows(src, axis),
      .src_stride = src.strides[axis],
      .index = index,
      .out = MutableRows(out.view, axis),
      .out_stride = out.view.strides[axis],
      .include_out = problem.options.include_out,
  };
  if (tables) {
    mean_by_tables(call, job);
  } else {
    mean_by_segments(call, job, sort_index(call, index, facts, shape.segments));
  }
  call.finish(out);
  return true;
}

}  // namespace tilewright::scatter
