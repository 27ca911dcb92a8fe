// The exports of mhc_post to Python.
#include "tilewright/mhc.h"

#include "ops/mhc/post/cuda/post_cuda_plan.h"
#include "ops/mhc/post/post_backward.h"
#include "ops/mhc/post/post_plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

mhc::PostInputs inputs_of(Call& call, nb::handle x, nb::handle h_res, nb::handle h_out,
                          nb::handle h_post) {
  return {call.input("x", x), call.optional_input("h_res", h_res), call.input("h_out", h_out),
          call.input("h_post", h_post)};
}

nb::object run(nb::handle x, nb::handle h_res, nb::handle h_out, nb::handle h_post,
               nb::handle out_object) {
  Call call(mhc::post_name);
  const mhc::PostInputs in = inputs_of(call, x, h_res, h_out, h_post);
  const Call::Output out =
      call.output(out_object, [&] { return ResultSpec{in.x.dtype, in.x.shape}; }, "x");
  call.run([&](const Context& context) {
    mhc_post(in.x, in.h_res, in.h_out, in.h_post, out.view, context);
  });
  return out.object;
}

nb::bytes run_reference(nb::handle x, nb::handle h_res, nb::handle h_out, nb::handle h_post) {
  Call call(mhc::post_name);
  const mhc::PostInputs in = inputs_of(call, x, h_res, h_out, h_post);
  result_spec(in);
  return to_python(reference(in));
}

/// Returns the gradients of x, h_res (or None), h_out and h_post. Only the benchmark passes `outs`,
/// which are four tensors to write them into.
nb::tuple run_backward(nb::handle grad_object, nb::handle x, nb::handle h_res, nb::handle h_out,
                       nb::handle h_post, nb::handle outs) {
  Call call(mhc::post_backward_name);
  const TensorView grad = call.input("grad", grad_object);
  const mhc::PostInputs in = inputs_of(call, x, h_res, h_out, h_post);
  const auto gradient_of = [&](const TensorView& input, int position) {
    const nb::object given = outs.is_none() ? nb::none() : nb::object(outs[position]);
    return call.output(given, [&] { return ResultSpec{input.dtype, input.shape}; });
  };
  const Call::Output out_x = gradient_of(in.x, 0);
  const Call::Output out_h_res =
      in.h_res ? gradient_of(*in.h_res, 1) : Call::Output{nb::none(), {}};
  const Call::Output out_h_out = gradient_of(in.h_out, 2);
  const Call::Output out_h_post = gradient_of(in.h_post, 3);
  const MhcPostGradients out{out_x.view, in.h_res ? std::optional(out_h_res.view) : std::nullopt,
                             out_h_out.view, out_h_post.view};
  call.run([&](const Context& context) {
    mhc_post_backward(grad, in.x, in.h_res, in.h_out, in.h_post, out, context);
  });
  return nb::make_tuple(out_x.object, out_h_res.object, out_h_out.object, out_h_post.object);
}

nb::tuple run_backward_reference(nb::handle grad_object, nb::handle x, nb::handle h_res,
                                 nb::handle h_out, nb::handle h_post) {
  Call call(mhc::post_backward_name);
  const TensorView grad = call.input("grad", grad_object);
  const mhc::PostInputs in = inputs_of(call, x, h_res, h_out, h_post);
  Checks check = call.check();
  check_backward_inputs(check, grad, in);
  const mhc::PostGradients out = backward_reference(grad, in);
  return nb::make_tuple(to_python(out.x), to_python(out.h_res), to_python(out.h_out),
                        to_python(out.h_post));
}

nb::dict plan(int64_t tokens, int64_t streams, int64_t width, const std::string& dtype,
              int64_t workers, int64_t fast_memory) {
  return to_python(
      mhc::make_post_plan({tokens, streams, width}, dtype_from(dtype), {workers, fast_memory})
          .summary(mhc::post_name, "token"));
}

nb::dict cuda_plan(int64_t tokens, int64_t streams, int64_t width, const std::string& dtype,
                   Override multiprocessors, Override shared_memory) {
  return to_python(
      mhc::on_cuda::make_cuda_post_plan({tokens, streams, width}, dtype_from(dtype)).summary(),
      gpu_to_plan_for(multiprocessors, shared_memory));
}

const Exports exports([](nb::module_& module) {
  define(module, run,
         "mhc_post(x: SameKind, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, "
         "out: Tensor | None) -> SameKind");
  define(module, run_backward,
         "mhc_post_backward(grad: SameKind, x: Tensor, h_res: Tensor | None, h_out: Tensor, "
         "h_post: Tensor, outs: Sequence[Tensor] | None) "
         "-> tuple[SameKind, SameKind | None, SameKind, SameKind]");
  define(module, run_reference,
         "mhc_post_reference(x: Array, h_res: Array | None, h_out: Array, h_post: Array) "
         "-> bytes");
  define(module, run_backward_reference,
         "mhc_post_backward_reference(grad: Array, x: Array, h_res: Array | None, h_out: Array, "
         "h_post: Array) -> tuple[bytes, ...]");
  define(module, plan,
         "mhc_post_plan(tokens: int, streams: int, width: int, dtype: str, workers: int, "
         "fast_memory: int) -> Plan");
  define(module, cuda_plan,
         "mhc_post_cuda_plan(tokens: int, streams: int, width: int, dtype: str, "
         "multiprocessors: int | None, shared_memory: int | None) -> Plan");
});

}  // namespace
}  // namespace tilewright::python
