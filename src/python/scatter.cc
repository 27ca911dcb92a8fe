// The exports of the scatter, segment and gather functions to Python.
#include <nanobind/stl/string_view.h>

#include <set>

#include "ops/scatter/cuda/scatter_cuda_plan.h"
#include "ops/scatter/scatter_checked.h"
#include "ops/scatter/scatter_work_plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using namespace scatter;

/// A copy of the operator's name that is never freed, because a GPU may report an error long after
/// the call.
const char* lasting(nb::handle name) {
  static std::set<std::string, std::less<>> names;  // The GIL guards it.
  const auto wanted = nb::cast<std::string_view>(name);
  const auto known = names.find(wanted);
  return (known != names.end() ? known : names.emplace(wanted).first)->c_str();
}

bool flag(nb::handle object) { return static_cast<bool>(nb::bool_(object)); }

Reduction reduction_of(const Call& call, nb::handle name) {
  return call.choice<Reduction>("reduce", name,
                                {"sum", "mean", "mul", "min", "max", "std", "logsumexp"});
}

/// How a call groups the slices of its source. Python passes this as a `Groups` tuple. `size` is
/// the result's length along `dim`, if the caller knows it.
struct Grouped {
  ScatterIndex index;
  int dim;
  std::optional<int64_t> size;

  Grouped(Call& call, nb::handle parts) {
    const auto [tensor, plan, is_indptr, axis, length] = items_of<5>(parts);
    index.is_indptr = flag(is_indptr);
    index.tensor = call.input(index.is_indptr ? "indptr" : "index", tensor);
    index.plan = call.optional_input("plan", plan);
    dim = axis.is_none() ? std::max(index.tensor.rank() - 1, 0) : call.small_integer("dim", axis);
    size = optional_integer(call, "dim_size", length);
  }

  /// The dtype and shape of a reduction's result. Without a `size`, this reads the index to find
  /// one, and may wait for a GPU.
  template <class Inputs>
  ResultSpec segments(const Call& call, LazilyChecked<Inputs>& checked) const {
    const auto spec = [&](const Context& context) {
      return segments_spec(checked.get(), size, context);
    };
    return size ? spec({}) : call.unlocked(spec);
  }

  ScatterSoftmax softmax(const Call& call, LazilyChecked<SoftmaxInputs>& checked, bool log,
                         double eps) const {
    const Dims shape = segments(call, checked).shape;
    return {shape[dim < 0 ? dim + shape.size() : dim], log, eps};
  }
};

nb::object run_div(nb::handle src_object, nb::handle count_object, nb::handle out_object) {
  Call call(div_name);
  const TensorView src = call.input("src", src_object);
  const TensorView count = call.input("count", count_object);
  const Call::Output out =
      call.output(out_object, [&] { return ResultSpec{src.dtype, src.shape}; }, "src");
  call.run([&](const Context& context) { scatter_mean_div(src, count, out.view, context); });
  return out.object;
}

/// Returns the result, and the winners' positions for min and max or None for other reductions.
nb::tuple run_reduce(nb::handle name, nb::handle reduce_object, nb::handle src_object,
                     nb::handle parts, nb::handle out_object, nb::handle deterministic,
                     nb::handle unbiased, nb::handle eps) {
  const char* op = lasting(name);
  Call call(op);
  const Reduction reduction = reduction_of(call, reduce_object);
  const TensorView src = call.input("src", src_object);
  const Grouped by(call, parts);
  ScatterOptions options{.include_out = !out_object.is_none() && !by.index.is_indptr,
                         .deterministic = flag(deterministic),
                         .unbiased = flag(unbiased),
                         .eps = call.number("eps", eps)};
  const ReduceInputs inputs{{src, by.index, by.dim}, reduction};
  LazilyChecked checked(op, inputs);
  const Call::Output out = call.output(out_object, [&] { return by.segments(call, checked); });
  checked.get();  // A call that needs a gradient stops before it runs, but must explain bad inputs.
  nb::object arg = nb::none();
  if (has_arg(reduction)) {
    const Call::Output winners = call.allocate({DType::int64, out.view.shape});
    arg = winners.object;
    options.arg = winners.view;
  }
  call.run([&](const Context& context) {
    check_results_and_run(checked.get(), out.view, options, context);
  });
  return nb::make_tuple(out.object, arg);
}

/// Spreads each segment's values over its rows, which is the backward pass of a reduction. For a
/// sum it is also the forward pass of a gather.
nb::object run_expand(nb::handle name, nb::handle reduce_object, nb::handle values_object,
                      nb::handle parts, nb::handle out_object, nb::handle src, nb::handle start,
                      nb::handle arg, nb::handle unbiased) {
  const char* op = lasting(name);
  Call call(op);
  const Reduction reduction = reduction_of(call, reduce_object);
  const TensorView values = call.input(reduction == Reduction::sum ? "src" : "grad", values_object);
  const Grouped by(call, parts);
  const ScatterSaved saved{call.optional_input("saved.src", src),
                           call.optional_input("saved.start", start),
                           call.optional_input("saved.arg", arg), flag(unbiased)};
  const ExpandInputs inputs{values, by.index, by.dim, reduction};
  LazilyChecked checked(op, inputs);
  const Call::Output out = call.output(out_object, [&] {
    return call.unlocked(
        [&](const Context& context) { return rows_spec(checked.get(), by.size, context); });
  });
  call.run([&](const Context& context) {
    check_results_and_run(checked.get(), out.view, saved, context);
  });
  return out.object;
}

nb::object run_softmax(nb::handle src_object, nb::handle parts, nb::handle log, nb::handle eps) {
  const char* op = softmax_name(flag(log));
  Call call(op);
  const TensorView src = call.input("src", src_object);
  const Grouped by(call, parts);
  const SoftmaxInputs inputs{{src, by.index, by.dim}};
  LazilyChecked checked(op, inputs);
  const ScatterSoftmax kind = by.softmax(call, checked, flag(log), call.number("eps", eps));
  const Call::Output out = call.allocate({src.dtype, src.shape});
  call.run([&](const Context& context) {
    check_results_and_run(checked.get(), out.view, kind, context);
  });
  return out.object;
}

nb::object run_softmax_backward(nb::handle grad_object, nb::handle result_object, nb::handle parts,
                                nb::handle log) {
  const char* op = softmax_backward_name;
  Call call(op);
  const TensorView grad = call.input("grad", grad_object);
  const TensorView result = call.input("result", result_object);
  const Grouped by(call, parts);
  const SoftmaxInputs inputs{{grad, by.index, by.dim, "grad"}};
  LazilyChecked checked(op, inputs);
  const ScatterSoftmax kind = by.softmax(call, checked, flag(log), 0);
  const Call::Output out = call.allocate({grad.dtype, grad.shape});
  call.run([&](const Context& context) {
    check_results_and_run(checked.get(), result, out.view, kind, context);
  });
  return out.object;
}

/// Returns the number of segments and, if the index has one axis, its plan. The CPU would not read
/// the plan of a sparse index, which is as long as its segments, so that is made only with
/// `always`.
nb::tuple run_plan(nb::handle index_object, nb::handle dim_size, nb::handle always) {
  Call call(plan_name);
  const TensorView index = call.input("index", index_object);
  const std::optional<int64_t> size = optional_integer(call, "dim_size", dim_size);
  const Checked checked(plan_name, PlanInputs{index});
  const int64_t segments = call.unlocked(
      [&](const Context& context) { return planned_segments(checked, size, context); });
  if (index.rank() != 1) return nb::make_tuple(segments, nb::none());
  if (!flag(always) && index.device.kind == DeviceKind::cpu &&
      is_sparse({1, index.shape[0], 1, segments})) {
    call.run([&](const Context& context) { check_entries(checked, segments, context); });
    return nb::make_tuple(segments, nb::none());
  }
  const Call::Output plan = call.allocate({DType::int64, {index.shape[0] + segments + 1}});
  call.run([&](const Context& context) {
    check_results_and_run(checked, segments, plan.view, context);
  });
  return nb::make_tuple(segments, plan.object);
}

nb::bytes run_div_reference(nb::handle src_object, nb::handle count_object) {
  Call call(div_name);
  const TensorView src = call.input("src", src_object);
  const TensorView count = call.input("count", count_object);
  div_result_spec(src, count);
  return to_python(div_reference(src, count));
}

/// The reference of a mean along the first axis.
nb::bytes run_mean_reference(nb::handle src_object, nb::handle index_object, int64_t segments) {
  Call call(mean_name);
  const TensorView src = call.input("src", src_object);
  const TensorView index = call.input("index", index_object);
  const ResultSpec spec = segments_spec(mean_name, src, floats, {index}, 0, segments, {});
  return to_python(
      reduce_reference(src, index, {nullptr, spec.dtype, spec.shape}, Reduction::mean, 0, {})
          .values);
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
  return to_python(on_cuda::make_cuda_div_plan(rows, cols, dtype_from(dtype)).summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

nb::dict mean_cuda_plan(int64_t rows, int64_t cols, int64_t segments, const std::string& dtype,
                        Override multiprocessors, Override shared_memory) {
  return to_python(on_cuda::make_cuda_mean_plan({1, rows, cols, segments}, 1, dtype_from(dtype),
                                                /*deterministic=*/true)
                       .summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

const Exports exports([](nb::module_& module) {
  define(module, run_div,
         "scatter_mean_div(src: SameKind, count: Tensor, out: Tensor | None) -> SameKind");
  define(module, run_reduce,
         "scatter_reduce(op: str, reduce: str, src: SameKind, groups: Groups, "
         "out: Tensor | None, deterministic: bool, unbiased: bool, eps: float) "
         "-> tuple[SameKind, SameKind | None]");
  define(module, run_expand,
         "scatter_expand(op: str, reduce: str, values: SameKind, groups: Groups, "
         "out: Tensor | None, src: Tensor | None, start: Tensor | None, arg: Tensor | None, "
         "unbiased: bool) -> SameKind");
  define(module, run_softmax,
         "scatter_softmax(src: SameKind, groups: Groups, log: bool, eps: float) -> SameKind");
  define(module, run_softmax_backward,
         "scatter_softmax_backward(grad: SameKind, result: Tensor, groups: Groups, log: bool) "
         "-> SameKind");
  define(module, run_plan,
         "scatter_plan(index: SameKind, dim_size: int | None, always: bool) "
         "-> tuple[int, SameKind | None]");
  define(module, run_div_reference,
         "scatter_mean_div_reference(src: Array, count: Array) -> bytes");
  define(module, run_mean_reference,
         "scatter_mean_reference(src: Array, index: Array, segments: int) -> bytes");
  define(module, div_plan,
         "scatter_mean_div_plan(rows: int, cols: int, dtype: str, workers: int, "
         "fast_memory: int) -> Plan");
  define(module, mean_plan,
         "scatter_mean_plan(rows: int, cols: int, segments: int, dtype: str, workers: int, "
         "fast_memory: int) -> Plan");
  define(module, div_cuda_plan,
         "scatter_mean_div_cuda_plan(rows: int, cols: int, dtype: str, "
         "multiprocessors: int | None, shared_memory: int | None) -> Plan");
  define(module, mean_cuda_plan,
         "scatter_mean_cuda_plan(rows: int, cols: int, segments: int, dtype: str, "
         "multiprocessors: int | None, shared_memory: int | None) -> Plan");
});

}  // namespace
}  // namespace tilewright::python
