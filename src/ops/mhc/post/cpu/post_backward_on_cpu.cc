// Carries out mhc_post_backward on the CPU.
#include "ops/mhc/post/post_backward.h"

#include "cpu/call.h"
#include "ops/mhc/post/cpu/post_backward_kernels.h"
#include "ops/mhc/post/post_plan.h"

namespace tilewright::mhc {

using namespace on_cpu;

void run_backward(cpu::Call& call, const TensorView& grad, const PostInputs& inputs,
                  const MhcPostGradients& out) {
  const Shape shape = inputs.shape();
  const int axes = inputs.token_axes();
  const StagedPostBackward staged(call, grad, inputs, out);
  const PostBackwardOperands operands{
      .dtype = grad.dtype,
      .streams = shape.streams,
      .identity = !inputs.h_res,
      .streaming = call.should_stream(staged.out_x, cpu::Stores::whole_lines),
      .grad = {staged.grad, axes},
      .x = {staged.x, axes},
      .h_res = {staged.h_res, axes},
      .h_out = {staged.h_out, axes},
      .h_post = {staged.h_post, axes},
      .out_x = {staged.out_x, axes},
      .out_h_out = {staged.out_h_out, axes},
      .grad_stride = staged.grad.strides[axes],
      .x_stride = staged.x.strides[axes],
      .out_x_stride = staged.out_x.strides[axes],
  };
  const PostBackwardPlan plan =
      make_post_backward_plan(shape, call.hardware(3 * byte_count(grad)).workers);
  const int64_t mixing = inputs.h_res ? shape.streams * shape.streams : 0;
  const int64_t weights = mixing + shape.streams;

  // The kernel adds to its dot products after every strip. Each worker has its own, because a
  // shared cache line would bounce between cores.
  const bool shares_tokens = plan.pieces > 1;
  const auto own_dots = call.worker_buffers<double>(weights, plan.split.workers);
  auto* piece_dots = call.scratch().take<double>(shares_tokens ? plan.split.units : 0, weights);

  const MutableRows out_h_res(staged.out_h_res, axes);
  const MutableRows out_h_post(staged.out_h_post, axes);
  const auto write_dots = [&](int64_t token, const double* dots) {
    for (int64_t w = 0; w < weights; ++w) {
      double sum = 0;
      for (int64_t piece = 0; piece < plan.pieces; ++piece) sum += dots[(piece * weights) + w];
      write(
          w < mixing ? out_h_res.at<float>(token) + w : out_h_post.at<float>(token) + (w - mixing),
          static_cast<float>(sum));
    }
  };

  const PostBackwardKernels& kernels = call.kernels<PostBackwardKernels>();
  cpu::for_each_unit(plan.split, [&](int64_t worker, int64_t unit) {
    double* dots = own_dots[worker];
    const int64_t token = unit / plan.pieces;
    std::fill_n(dots, weights, 0.0);
    kernels.backward(operands, token, nth_part(unit % plan.pieces, plan.piece, shape.width), dots);
    if (shares_tokens) {
      std::copy_n(dots, weights, piece_dots + (unit * weights));
    } else {
      write_dots(token, dots);
    }
  });
  if (shares_tokens) {
    for (int64_t token = 0; token < shape.tokens; ++token) {
      write_dots(token, piece_dots + (token * plan.pieces * weights));
    }
  }
}

}  // namespace tilewright::mhc
