// Carries out mhc_post on a GPU.
#include "ops/mhc/post/cuda/post_cuda_plan.h"
#include "ops/mhc/post/cuda/post_launches.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run(cuda::Call& call, const PostInputs& inputs, const MutableTensorView& out_view) {
  const PostInputs in = staged(call, inputs);
  const bool overwrites_x = in.x.data == out_view.data && in.h_res &&
                            !make_cuda_post_plan(in.shape(), out_view.dtype).holds_streams;
  const MutableTensorView out =
      overwrites_x ? call.separate_output(out_view) : call.output(out_view, 1);
  launch_post(call, in, out);
}

}  // namespace tilewright::mhc
