// Carries out softmax_grad_front and softmax_grad on the CPU.
#include <array>
#include <numeric>

#include "cpu/call.h"
#include "ops/softmax/cpu/softmax_kernels.h"
#include "ops/softmax/softmax_plan.h"

namespace tilewright::softmax {

using namespace on_cpu;

namespace {

/// Longer rows go to `long_rows`, which writes one row while it reads the next.
constexpr int64_t max_short_row = 512;

void write_sums(const MutableRows& out, Range rows, const double* sums) {
  auto cursor = out.from<float>(rows.begin);
  for (int64_t i = 0; i < rows.size(); ++i) write(cursor.next(), static_cast<float>(sums[i]));
}

void sum_whole_rows(const Kernels& kernels, const Operands& operands, const RowPlan& plan) {
  cpu::for_each_run(plan.split, plan.step, [&](int64_t, Range rows) {
    std::array<double, max_step> sums;
    plan.for_each_tile(rows, [&](Tile tile) {
      if (tile.cols.begin == 0) std::fill_n(sums.begin(), tile.rows.size(), 0.0);
      kernels.add_sums(operands, tile, sums.data());
      if (tile.cols.end == plan.cols) write_sums(operands.out, tile.rows, sums.data());
    });
  });
}

/// The gradient goes row by row within the plan's steps, so that each row is still in the cache
/// when it is read again.
void write_whole_rows(const Kernels& kernels, const Operands& operands, const RowPlan& plan) {
  const auto kernel = plan.cols <= max_short_row ? kernels.short_rows : kernels.long_rows;
  cpu::for_each_run(plan.split, plan.step,
                    [&](int64_t, Range rows) { kernel(operands, {rows, {0, plan.cols}}); });
}

/// With few long rows, workers share the chunks of a row. The chunks' sums are then added in order,
/// which gives the same bits as one worker would.
void run_shared_rows(const Kernels& kernels, const Operands& operands, Result result,
                     const RowPlan& plan, Scratch& scratch) {
  auto* chunk_sums = scratch.take<double>(plan.split.units);
  auto* sums = scratch.take<double>(plan.rows);
  const int64_t chunks = plan.pieces();
  cpu::for_each_run(plan.split, 1, [&](int64_t, Range units) {
    double* sum = chunk_sums + units.begin;
    plan.for_each_tile(units, [&](Tile tile) {
      *sum = 0;
      kernels.add_sums(operands, tile, sum++);
    });
  });
  for (int64_t row = 0; row < plan.rows; ++row) {
    sums[row] =
        std::accumulate(chunk_sums + (row * chunks), chunk_sums + ((row + 1) * chunks), 0.0);
  }
  if (result == Result::front) write_sums(operands.out, {0, plan.rows}, sums);
  if (result == Result::front) return;
  cpu::for_each_tile(
      plan, [&](int64_t, Tile tile) { kernels.gradient(operands, tile, sums + tile.rows.begin); });
}

}  // namespace

void run(cpu::Call& call, const Problem& problem) {
  const Result result = problem.result;
  const int outer = problem.outer_axes;
  const bool along_rows = problem.shape.inner == 1;
  const int dense_axes = along_rows ? 1 : problem.dy.rank() - outer - 1;
  const TensorView dy = call.input(problem.dy, dense_axes);
  const TensorView y = call.input(problem.y, dense_axes);
  const MutableTensorView out =
      call.output(problem.out, along_rows && result == Result::front ? 0 : dense_axes);

  const Kernels& kernels = call.kernels<Kernels>();
  const Rows dy_rows(dy, outer);
  const Rows y_rows(y, outer);
  const int64_t next = problem.shape.length > max_short_row && problem.shape.outer > 1 ? 1 : 0;
  const bool streaming = call.should_stream(
      out, cpu::Stores::row_by_row,
      {dy.data, y.data, dy_rows.at<std::byte>(next), y_rows.at<std::byte>(next)});
  const Operands operands{
      .dtype = dy.dtype,
      .cols = problem.shape.length,
      .dy = dy_rows,
      .y = y_rows,
      .out = {out, outer},
      .streaming = streaming,
  };
  const RowPlan plan = make_plan(result, problem.shape, dy.dtype,
                                 call.hardware((2 * byte_count(dy)) + byte_count(out)));
  if (!along_rows) {
    const SummedAxis axis{problem.shape.length, group_rows(problem.shape), dy.strides[outer],
                          y.strides[outer], out.strides[outer]};
    cpu::for_each_tile(plan,
                       [&](int64_t, Tile tile) { kernels.columns(operands, axis, result, tile); });
  } else if (plan.share_rows) {
    run_shared_rows(kernels, operands, result, plan, call.scratch());
  } else {
    (result == Result::front ? sum_whole_rows : write_whole_rows)(kernels, operands, plan);
  }
}

}  // namespace tilewright::softmax
