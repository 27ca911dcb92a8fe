#include "tilewright/softmax.h"

#include "ops/softmax/backward.h"
#include "ops/softmax/cuda/plan.h"
#include "ops/softmax/plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using softmax::Result;

template <Result result>
nb::object run(nb::handle dy_object, nb::handle y_object, nb::handle dim_object,
               nb::handle out_object) {
  Call call(op_name(result));
  const TensorView dy = call.input("dy", dy_object);
  const TensorView y = call.input("y", y_object);
  const int dim = call.small_integer("dim", dim_object);
  const Call::Output out = call.output(
      out_object, [&] { return result_spec(result, dy, y, dim); },
      result == Result::front ? "" : "dy");
  call.run([&](const Context& context) {
    (result == Result::front ? softmax_grad_front : softmax_grad)(dy, y, out.view, dim, context);
  });
  return out.object;
}

template <Result result>
nb::tuple run_backward(nb::handle grad, nb::handle dy, nb::handle y, nb::handle dim) {
  Call call(backward_name(result));
  const softmax::BackwardInputs inputs{result, call.input("grad", grad), call.input("dy", dy),
                                       call.input("y", y), call.small_integer("dim", dim)};
  const ResultSpec spec = gradient_spec(inputs);
  const Call::Output out_dy = call.allocate(spec);
  const Call::Output out_y = call.allocate(spec);
  call.run([&](const Context& context) { backward(inputs, {out_dy.view, out_y.view}, context); });
  return nb::make_tuple(out_dy.object, out_y.object);
}

template <Result result>
nb::bytes run_reference(nb::handle dy_object, nb::handle y_object) {
  Call call(op_name(result));
  const TensorView dy = call.input("dy", dy_object);
  const TensorView y = call.input("y", y_object);
  result_spec(result, dy, y, -1);
  return to_python(reference(result, dy, y, -1));
}

template <Result result>
nb::dict plan(int64_t rows, int64_t cols, const std::string& dtype, int64_t workers,
              int64_t fast_memory) {
  return to_python(make_plan(result, {rows, cols, 1}, dtype_from(dtype), {workers, fast_memory})
                       .summary(op_name(result)));
}

template <Result result>
nb::dict cuda_plan(int64_t rows, int64_t cols, const std::string& dtype, Override multiprocessors,
                   Override shared_memory) {
  const cuda::Gpu gpu = gpu_to_plan_for(multiprocessors, shared_memory);
  return to_python(make_cuda_plan(result, {rows, cols, 1}, dtype_from(dtype), gpu).summary(result),
                   gpu);
}

const Exports exports([](nb::module_& module) {
  define_operator(module, "softmax_grad_front", run<Result::front>);
  define_operator(module, "softmax_grad", run<Result::gradient>);
  define_operator(module, "softmax_grad_front_backward", run_backward<Result::front>);
  define_operator(module, "softmax_grad_backward", run_backward<Result::gradient>);
  module.def("softmax_grad_front_reference", run_reference<Result::front>);
  module.def("softmax_grad_reference", run_reference<Result::gradient>);
  module.def("softmax_grad_front_plan", plan<Result::front>);
  module.def("softmax_grad_plan", plan<Result::gradient>);
  define_operator(module, "softmax_grad_front_cuda_plan", cuda_plan<Result::front>);
  define_operator(module, "softmax_grad_cuda_plan", cuda_plan<Result::gradient>);
});

}  // namespace
}  // namespace tilewright::python
