#include <nanobind/stl/string_view.h>

#include <set>

#include "ops/scatter/cuda/plan.h"
#include "ops/scatter/plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using namespace scatter;

/// A GPU may name the operator in an error long after the call.
const char* lasting(nb::handle name) {
  static std::set<std::string, std::less<>> names;  // under the GIL
  const auto wanted = nb::cast<std::string_view>(name);
  const auto known = names.find(wanted);
  return (known != names.end() ? known : names.emplace(wanted).first)->c_str();
}

bool flag(nb::handle object) { return static_cast<bool>(nb::bool_(object)); }

Reduction reduction_of(const Call& call, nb::handle name) {
  return call.choice<Reduction>("reduce", name,
                                {"sum", "mean", "mul", "min", "max", "std", "logsumexp"});
}

/// It crosses as the tuple (index, plan, is_indptr, dim, size). `size` is that of the result along
/// `dim`, if the caller knows it.
struct Grouped {
  ScatterIndex index;
  int dim;
  std::optional<int64_t> size;

  Grouped(Call& call, nb::handle parts) {
    const nb::object axis = parts[3];
    const nb::object length = parts[4];
    index.is_indptr = flag(parts[2]);
    index.tensor = call.input(index.is_indptr ? "indptr" : "index", parts[0]);
    index.plan = call.optional_input("plan", parts[1]);
    dim = axis.is_none() ? std::max(index.tensor.rank() - 1, 0) : call.small_integer("dim", axis);
    if (!length.is_none()) size = call.integer("dim_size", length);
  }

  /// Without a size, this reads the index, and may wait for a GPU.
  ResultSpec segments(const Call& call, const char* op, const TensorView& src,
                      DTypeSet dtypes) const {
    const auto spec = [&](const Context& context) {
      return segments_spec(op, src, dtypes, index, dim, size, context);
    };
    return size ? spec({}) : call.unlocked(spec);
  }

  ScatterSoftmax softmax(const Call& call, const char* op, const TensorView& src, bool log,
                         double eps) const {
    const Dims shape = segments(call, op, src, reals).shape;
    return {shape[dim < 0 ? dim + shape.size() : dim], log, eps};
  }
};

nb::object run_div(nb::handle src_object, nb::handle count_object, nb::handle out_object) {
  Call call(div_name);
  const TensorView src = call.input("src", src_object);
  const TensorView count = call.input("count", count_object);
  const Call::Output out =
      call.output(out_object, [&] { return div_result_spec(src, count); }, "src");
  call.run([&](const Context& context) { scatter_mean_div(src, count, out.view, context); });
  return out.object;
}

/// Returns the result and, for min and max, the winning rows.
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
  const Call::Output out =
      call.output(out_object, [&] { return by.segments(call, op, src, dtypes_for(reduction)); });
  nb::object arg = nb::none();
  if (has_arg(reduction)) {
    const Call::Output winners = call.allocate({DType::int64, out.view.shape});
    arg = winners.object;
    options.arg = winners.view;
  }
  call.run([&](const Context& context) {
    reduce(op, src, by.index, out.view, reduction, by.dim, options, context);
  });
  return nb::make_tuple(out.object, arg);
}

/// The backward pass of a reduction; that of a sum is the gather.
nb::object run_expand(nb::handle name, nb::handle reduce_object, nb::handle values_object,
                      nb::handle parts, nb::handle out_object, nb::handle src, nb::handle start,
                      nb::handle arg, nb::handle unbiased) {
  const char* op = lasting(name);
  Call call(op);
  const Reduction reduction = reduction_of(call, reduce_object);
  const TensorView values = call.input("src", values_object);
  const Grouped by(call, parts);
  const ScatterSaved saved{call.optional_input("saved.src", src),
                           call.optional_input("saved.start", start),
                           call.optional_input("saved.arg", arg), flag(unbiased)};
  const Call::Output out = call.output(out_object, [&] {
    return call.unlocked([&](const Context& context) {
      return rows_spec(op, values, by.index, by.dim, by.size, context);
    });
  });
  call.run([&](const Context& context) {
    reduce_backward(op, values, by.index, out.view, reduction, by.dim, saved, context);
  });
  return out.object;
}

nb::object run_softmax(nb::handle src_object, nb::handle parts, nb::handle log, nb::handle eps) {
  const char* op = softmax_name(flag(log));
  Call call(op);
  const TensorView src = call.input("src", src_object);
  const Grouped by(call, parts);
  const ScatterSoftmax kind = by.softmax(call, op, src, flag(log), call.number("eps", eps));
  const Call::Output out = call.allocate({src.dtype, src.shape});
  call.run([&](const Context& context) {
    scatter_softmax(src, by.index, out.view, kind, by.dim, context);
  });
  return out.object;
}

nb::object run_softmax_backward(nb::handle grad_object, nb::handle result_object, nb::handle parts,
                                nb::handle log) {
  const char* op = softmax_name(flag(log));
  Call call(op);
  const TensorView grad = call.input("grad", grad_object);
  const TensorView result = call.input("result", result_object);
  const Grouped by(call, parts);
  const ScatterSoftmax kind = by.softmax(call, op, grad, flag(log), 0);
  const Call::Output out = call.allocate({grad.dtype, grad.shape});
  call.run([&](const Context& context) {
    scatter_softmax_backward(grad, result, by.index, out.view, kind, by.dim, context);
  });
  return out.object;
}

/// Returns the number of segments and, if the index has one axis, its plan.
nb::tuple run_plan(nb::handle index_object, nb::handle dim_size) {
  Call call("ScatterPlan");
  const TensorView index = call.input("index", index_object);
  const auto size =
      dim_size.is_none() ? std::nullopt : std::optional(call.integer("dim_size", dim_size));
  const int64_t segments =
      call.unlocked([&](const Context& context) { return planned_segments(index, size, context); });
  if (index.rank() != 1) return nb::make_tuple(segments, nb::none());
  const Call::Output plan = call.allocate({DType::int64, {index.shape[0] + segments + 1}});
  call.run([&](const Context& context) { scatter_plan(index, segments, plan.view, context); });
  return nb::make_tuple(segments, plan.object);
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
  define_operator(module, "scatter_reduce", run_reduce);
  define_operator(module, "scatter_expand", run_expand);
  define_operator(module, "scatter_softmax", run_softmax);
  define_operator(module, "scatter_softmax_backward", run_softmax_backward);
  define_operator(module, "scatter_plan", run_plan);
  module.def("scatter_mean_div_reference", run_div_reference);
  module.def("scatter_mean_reference", run_mean_reference);
  module.def("scatter_mean_div_plan", div_plan);
  module.def("scatter_mean_plan", mean_plan);
  define_operator(module, "scatter_mean_div_cuda_plan", div_cuda_plan);
  define_operator(module, "scatter_mean_cuda_plan", mean_cuda_plan);
});

}  // namespace
}  // namespace tilewright::python
