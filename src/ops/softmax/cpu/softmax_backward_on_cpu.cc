// Carries out the backward passes of softmax_grad_front and softmax_grad on the CPU.
#include "ops/softmax/softmax_grad_backward.h"

#include "cpu/call.h"
#include "ops/softmax/cpu/softmax_backward_kernels.h"

namespace tilewright::softmax {

using namespace on_cpu;

void run_backward(cpu::Call& call, const StagedBackward& staged) {
  const int last = staged.dy.rank() - 1;
  const int64_t cols = staged.dy.shape[last];
  const BackwardOperands operands{
      .dtype = staged.dy.dtype,
      .front = staged.result == Result::front,
      .one_sum_a_row = staged.one_sum_a_row,
      .streaming = call.should_stream(staged.out_dy, cpu::Stores::whole_lines),
      .grad = {staged.grad, last},
      .dy = {staged.dy, last},
      .y = {staged.y, last},
      .s = {staged.s, last},
      .z = {staged.z, last},
      .out_dy = {staged.out_dy, last},
      .out_y = {staged.out_y, last},
  };
  const RowPlan plan = plan_elementwise({.op = backward_name(staged.result),
                                         .rows = element_count(staged.dy) / cols,
                                         .cols = cols,
                                         .column_bytes = 5 * size_of(operands.dtype)},
                                        call.hardware(5 * byte_count(staged.dy)));
  const BackwardKernels& kernels = call.kernels<BackwardKernels>();
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) { kernels.apply(operands, tile); });
}

}  // namespace tilewright::softmax
