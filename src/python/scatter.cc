#include "ops/scatter/cuda/plan.h"
#include "ops/scatter/plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using namespace scatter;

nb::object run_div(nb::handle src_object, nb::handle count_object, nb::handle out_object) {
  Call call(div_name);
  const TensorView src = call.input("src", src_object);
  const TensorView count = call.input("count", count_object);
  const Call::Output out = call.output(out_object, [&] { return div_result_spec(src, count); });
  call.run([&](const Context& context) { scatter_mean_div(src, count, out.view, context); });
  return out.object;
}

nb::object run_mean(nb::handle src_object, nb::handle index_object, nb::handle dim_object,
                    nb::handle out_object, nb::handle dim_size, nb::handle deterministic) {
  Call call(mean_name);
  const TensorView src = call.input("src", src_object);
  const TensorView index = call.input("index", index_object);
  const int dim = call.small_integer("dim", dim_object);
  const Call::Output out = call.output(out_object, [&] {
    const auto size =
        dim_size.is_none() ? std::nullopt : std::optional(call.integer("dim_size", dim_size));
    const auto spec = [&](const Context& context) {
      return mean_result_spec(src, index, dim, size, context);
    };
    return size ? spec({}) : call.unlocked(spec);  // which reads the index, and may wait for a GPU
  });
  const ScatterOptions options{.include_out = !out_object.is_none(),
                               .deterministic = static_cast<bool>(nb::bool_(deterministic))};
  call.run(
      [&](const Context& context) { scatter_mean(src, index, out.view, dim, options, context); });
  return out.object;
}

nb::bytes run_div_reference(nb::handle src_object, nb::handle count_object) {
  Call call(div_name);
  const TensorView src = call.input("src", src_object);
  const TensorView count = call.input("count", count_object);
  div_result_spec(src, count);
  return to_python(div_reference(src, count));
}

/// Along the first axis.
nb::bytes run_mean_reference(nb::handle src_object, nb::handle index_object, int64_t segments) {
  Call call(mean_name);
  const TensorView src = call.input("src", src_object);
  const TensorView index = call.input("index", index_object);
  const ResultSpec spec = mean_result_spec(src, index, 0, segments, {});
  return to_python(mean_reference(src, index, {nullptr, spec.dtype, spec.shape}, 0, false));
}

nb::dict div_plan(int64_t rows, int64_t cols, const std::string& dtype, int64_t workers,
                  int64_t fast_memory) {
  return to_python(
      make_div_plan(rows, cols, dtype_from(dtype), {workers, fast_memory}).summary(div_name));
}

nb::dict mean_plan(int64_t rows, int64_t cols, int64_t segments, const std::string& dtype,
                   int64_t workers, int64_t fast_memory) {
  return to_python(make_mean_plan({1, rows, cols, segments}, dtype_from(dtype),
                                  /*index_is_sorted=*/false, {workers, fast_memory})
                       .summary());
}

nb::dict div_cuda_plan(int64_t rows, int64_t cols, const std::string& dtype,
                       Override multiprocessors, Override shared_memory) {
  return to_python(make_cuda_div_plan(rows, cols, dtype_from(dtype)).summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

nb::dict mean_cuda_plan(int64_t rows, int64_t cols, int64_t segments, const std::string& dtype,
                        Override multiprocessors, Override shared_memory) {
  return to_python(
      make_cuda_mean_plan({1, rows, cols, segments}, 1, dtype_from(dtype), /*deterministic=*/true)
          .summary(),
      gpu_to_plan_for(multiprocessors, shared_memory));
}

const Exports exports([](nb::module_& module) {
  define_operator(module, "scatter_mean_div", run_div);
  define_operator(module, "scatter_mean", run_mean);
  module.def("scatter_mean_div_reference", run_div_reference);
  module.def("scatter_mean_reference", run_mean_reference);
  module.def("scatter_mean_div_plan", div_plan);
  module.def("scatter_mean_plan", mean_plan);
  define_operator(module, "scatter_mean_div_cuda_plan", div_cuda_plan);
  define_operator(module, "scatter_mean_cuda_plan", mean_cuda_plan);
});

}  // namespace
}  // namespace tilewright::python
