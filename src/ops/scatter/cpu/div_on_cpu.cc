// Carries out scatter_mean_div on the CPU.
#include "cpu/call.h"
#include "ops/scatter/cpu/div_kernels.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter {

using namespace on_cpu;

void run_div(cpu::Call& call, const TensorView& src_view, const TensorView& count,
             const MutableTensorView& out_view) {
  if (element_count(out_view) == 0) return;
  const int row_axes = src_view.rank() - count.rank();
  const TensorView src = call.input(src_view, row_axes);
  const MutableTensorView out = call.output(out_view, row_axes);
  const int64_t rows = element_count(count);
  const DivOperands operands{
      .dtype = src.dtype,
      .src = Rows(src, count.rank()),
      .count_dtype = count.dtype,
      .count = call.input(count, count.rank()).data,
      .out = MutableRows(out, count.rank()),
      .dense = is_dense(src) && is_dense(out),
      .cols = element_count(src) / rows,
      .streaming = call.should_stream(out, cpu::Stores::row_by_row, {src.data}),
  };
  const RowPlan plan =
      make_div_plan(rows, operands.cols, src.dtype, call.hardware(2 * byte_count(src)));
  const DivKernels& kernels = call.kernels<DivKernels>();
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) { kernels.divide(operands, tile); });
}

}  // namespace tilewright::scatter
