// The exports of softmax_grad_front and softmax_grad to Python.
#include "tilewright/softmax.h"

#include "ops/softmax/cuda/softmax_cuda_plan.h"
#include "ops/softmax/softmax_checked.h"
#include "ops/softmax/softmax_grad_backward.h"
#include "ops/softmax/softmax_plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using softmax::Result;

template <Result result>
nb::object run(nb::handle dy, nb::handle y, nb::handle dim, nb::handle out_object) {
  Call call(op_name(result));
  const softmax::Inputs in{result, call.input("dy", dy), call.input("y", y),
                           call.small_integer("dim", dim)};
  LazilyChecked checked(op_name(result), in);
  const Call::Output out =
      result == Result::front
          ? call.output(out_object, [&] { return checked.get().specs(); })
          : call.output(out_object, [&] { return ResultSpec{in.dy.dtype, in.dy.shape}; }, "dy");
  call.run(
      [&](const Context& context) { check_results_and_run(checked.get(), out.view, context); });
  return out.object;
}

template <Result result>
nb::tuple run_backward(nb::handle grad, nb::handle dy, nb::handle y, nb::handle dim) {
  Call call(backward_name(result));
  const softmax::BackwardInputs inputs{result, call.input("grad", grad), call.input("dy", dy),
                                       call.input("y", y), call.small_integer("dim", dim)};
  const Checked checked(backward_name(result), inputs);
  const Call::Output out_dy = call.allocate(checked.specs());
  const Call::Output out_y = call.allocate(checked.specs());
  call.run([&](const Context& context) {
    check_results_and_run(checked, {out_dy.view, out_y.view}, context);
  });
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
  return to_python(softmax::on_cuda::make_cuda_plan(result, {rows, cols, 1}, dtype_from(dtype), gpu)
                       .summary(result),
                   gpu);
}

const Exports exports([](nb::module_& module) {
  define(module, run<Result::front>,
         "softmax_grad_front(dy: SameKind, y: Tensor, dim: int, out: Tensor | None) -> SameKind");
  define(module, run<Result::gradient>,
         "softmax_grad(dy: SameKind, y: Tensor, dim: int, out: Tensor | None) -> SameKind");
  define(module, run_backward<Result::front>,
         "softmax_grad_front_backward(grad: SameKind, dy: Tensor, y: Tensor, dim: int) "
         "-> tuple[SameKind, SameKind]");
  define(module, run_backward<Result::gradient>,
         "softmax_grad_backward(grad: SameKind, dy: Tensor, y: Tensor, dim: int) "
         "-> tuple[SameKind, SameKind]");
  define(module, run_reference<Result::front>,
         "softmax_grad_front_reference(dy: Array, y: Array) -> bytes");
  define(module, run_reference<Result::gradient>,
         "softmax_grad_reference(dy: Array, y: Array) -> bytes");
  define(module, plan<Result::front>,
         "softmax_grad_front_plan(rows: int, cols: int, dtype: str, workers: int, "
         "fast_memory: int) -> Plan");
  define(module, plan<Result::gradient>,
         "softmax_grad_plan(rows: int, cols: int, dtype: str, workers: int, fast_memory: int) "
         "-> Plan");
  define(module, cuda_plan<Result::front>,
         "softmax_grad_front_cuda_plan(rows: int, cols: int, dtype: str, "
         "multiprocessors: int | None, shared_memory: int | None) -> Plan");
  define(module, cuda_plan<Result::gradient>,
         "softmax_grad_cuda_plan(rows: int, cols: int, dtype: str, multiprocessors: int | None, "
         "shared_memory: int | None) -> Plan");
});

}  // namespace
}  // namespace tilewright::python
