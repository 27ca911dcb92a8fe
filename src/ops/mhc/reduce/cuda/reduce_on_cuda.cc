// Carries out mhc_reduce and its backward pass on a GPU.
#include "ops/mhc/reduce/cuda/reduce_launches.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run(cuda::Call& call, const ReduceInputs& inputs, const MutableTensorView& out_view) {
  const MutableTensorView out = call.output(out_view, 1);
  launch_reduce(call, {call.input(inputs.x, 1), call.input(inputs.h_pre, 1)}, out);
}

void run_backward(cuda::Call& call, const TensorView& grad, const ReduceInputs& inputs,
                  const MhcReduceGradients& out) {
  const MutableTensorView out_x = call.output(out.x, 1);
  const MutableTensorView out_h_pre = call.output(out.h_pre, 1);
  launch_reduce_backward(call, call.input(grad, 1),
                         {call.input(inputs.x, 1), call.input(inputs.h_pre, 1)},
                         {out_x, out_h_pre});
}

}  // namespace tilewright::mhc
