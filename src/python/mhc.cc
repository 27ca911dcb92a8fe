#include "tilewright/mhc.h"

#include "ops/mhc/cuda/plan.h"
#include "ops/mhc/plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

mhc::Inputs inputs_of(Call& call, nb::handle x, nb::handle h_res, nb::handle h_out,
                      nb::handle h_post) {
  return {call.input("x", x), call.optional_input("h_res", h_res), call.input("h_out", h_out),
          call.input("h_post", h_post)};
}

nb::object run(nb::handle x, nb::handle h_res, nb::handle h_out, nb::handle h_post,
               nb::handle out_object) {
  Call call(mhc::op_name);
  const mhc::Inputs in = inputs_of(call, x, h_res, h_out, h_post);
  const Call::Output out = call.output(out_object, [&] { return result_spec(in); });
  call.run([&](const Context& context) {
    mhc_post(in.x, in.h_res, in.h_out, in.h_post, out.view, context);
  });
  return out.object;
}

nb::bytes run_reference(nb::handle x, nb::handle h_res, nb::handle h_out, nb::handle h_post) {
  Call call(mhc::op_name);
  const mhc::Inputs in = inputs_of(call, x, h_res, h_out, h_post);
  result_spec(in);
  return to_python(reference(in));
}

nb::dict plan(int64_t tokens, int64_t streams, int64_t width, const std::string& dtype,
              int64_t workers, int64_t fast_memory) {
  return to_python(
      mhc::make_plan({tokens, streams, width}, dtype_from(dtype), {workers, fast_memory})
          .summary(mhc::op_name, "token"));
}

nb::dict cuda_plan(int64_t tokens, int64_t streams, int64_t width, const std::string& dtype,
                   Override multiprocessors, Override shared_memory) {
  return to_python(mhc::make_cuda_plan({tokens, streams, width}, dtype_from(dtype)).summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

const Exports exports([](nb::module_& module) {
  define_operator(module, "mhc_post", run);
  define_operator(module, "mhc_post_reference", run_reference);
  module.def("mhc_post_plan", plan);
  define_operator(module, "mhc_post_cuda_plan", cuda_plan);
});

}  // namespace
}  // namespace tilewright::python
