// The exports to Python of non_finite_check and of the operators on lists of gradients.
#include "tilewright/finite.h"

#include <nanobind/stl/vector.h>

#include "ops/finite/cuda/scan_cuda_plan.h"
#include "ops/finite/gradients.h"
#include "ops/finite/non_finite_check.h"
#include "ops/finite/scan_plan.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

/// Returns the tensor at `position`, and prefetches those after it. The tensors come as a tuple,
/// since another thread could empty a list while the GIL is released.
nb::handle tensor_at(const nb::tuple& tensors, std::size_t position) {
  constexpr std::size_t ahead = 8;
  const std::size_t left = tensors.size() - position;
  if (left > 2 * ahead) prefetch_object(tensors[position + (2 * ahead)]);
  if (left > ahead) prefetch_metadata(tensors[position + ahead]);
  return tensors[position];
}

Name name_at(std::size_t position) { return {"tensors", static_cast<int64_t>(position)}; }

std::vector<TensorView> views_of(Call& call, const nb::tuple& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    views.push_back(call.input(name_at(i), tensor_at(tensors, i)));
  }
  return views;
}

std::vector<MutableTensorView> mutable_views_of(Call& call, const nb::tuple& tensors) {
  std::vector<MutableTensorView> views;
  views.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    views.push_back(call.in_place(name_at(i), tensor_at(tensors, i)));
  }
  return views;
}

nb::object run(const nb::tuple& tensors) {
  Call call(finite::op_name, Call::Gradients::ignore);
  finite::ScanList list(tensors.size());
  const auto add_up_to = [&](std::size_t end) {
    for (std::size_t i = list.entries().size(); i < end; ++i) {
      list.add(call.input(name_at(i), tensor_at(tensors, i)));
    }
  };

  constexpr std::size_t long_list = 512;  // A list this long repays waking a second thread.
  finite::Progress done;
  if (tensors.size() >= long_list) {
    add_up_to(1);
    // This stops at any unusual tensor, so that no Python code runs inside a parallel region.
    const auto add_plain = [&] {
      TensorView view;
      if (!call.try_plain_input(tensor_at(tensors, list.entries().size()), view)) return false;
      list.add(view);
      return true;
    };
    done = finite::scan_while_adding(list, add_plain, {});
  }
  add_up_to(tensors.size());

  const Call::Output out = call.allocate({DType::float32, {1}});
  call.run([&](const Context& context) { finite::scan(list, done, out.view, context); });
  return out.object;
}

nb::tuple report(const nb::tuple& tensors, double norm_type) {
  Call call(finite::report_name, Call::Gradients::ignore);
  const std::vector<TensorView> views = views_of(call, tensors);
  const Call::Output norm = call.allocate({DType::float64, {}});
  const Call::Output nans = call.allocate({DType::int64, {std::ssize(views)}});
  const Call::Output infs = call.allocate({DType::int64, {std::ssize(views)}});
  call.unlocked([&](const Context& context) {
    gradient_report(views, norm.view, {nans.view, infs.view}, norm_type, context);
  });
  return nb::make_tuple(norm.object, nans.object, infs.object);
}

nb::tuple unscale(const nb::tuple& tensors, nb::handle inv_scale) {
  Call call(finite::unscale_name, Call::Gradients::ignore);
  const std::vector<MutableTensorView> views = mutable_views_of(call, tensors);
  const TensorView factor = call.input("inv_scale", inv_scale);
  const Call::Output nans = call.allocate({DType::int64, {std::ssize(views)}});
  const Call::Output infs = call.allocate({DType::int64, {std::ssize(views)}});
  call.unlocked([&](const Context& context) {
    check_and_unscale(views, factor, {nans.view, infs.view}, context);
  });
  return nb::make_tuple(nans.object, infs.object);
}

void clip(const nb::tuple& tensors, nb::handle norm, double max_norm) {
  Call call(finite::clip_name, Call::Gradients::ignore);
  const std::vector<MutableTensorView> views = mutable_views_of(call, tensors);
  const TensorView total = call.input("norm", norm);
  call.unlocked([&](const Context& context) { clip_to_norm(views, total, max_norm, context); });
}

nb::dict cuda_plan(std::vector<int64_t> bytes, Override multiprocessors, Override shared_memory) {
  std::erase(bytes, 0);
  return to_python(finite::on_cuda::make_cuda_plan(bytes).summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

double norm_reference(const nb::tuple& tensors) {
  Call call(finite::report_name);
  return finite::reference_norm(views_of(call, tensors), 2);
}

nb::dict plan(std::vector<int64_t> bytes, int64_t workers, int64_t fast_memory) {
  return to_python(finite::Plan(std::move(bytes), {workers, fast_memory}).summary());
}

const Exports exports([](nb::module_& module) {
  define(module, run, "non_finite_check(tensors: tuple[SameKind, ...]) -> SameKind");
  define(module, report,
         "gradient_report(tensors: tuple[SameKind, ...], norm_type: float) "
         "-> tuple[SameKind, SameKind, SameKind]");
  define(module, unscale,
         "check_and_unscale(tensors: tuple[SameKind, ...], inv_scale: Tensor) "
         "-> tuple[SameKind, SameKind]");
  define(module, clip,
         "clip_to_norm(tensors: tuple[Tensor, ...], norm: Tensor, max_norm: float) -> None");
  define(module, norm_reference, "gradient_norm_reference(tensors: tuple[Array, ...]) -> float");
  define(module, plan,
         "non_finite_check_plan(sizes: Sequence[int], workers: int, fast_memory: int) -> Plan");
  define(module, cuda_plan,
         "non_finite_check_cuda_plan(sizes: Sequence[int], multiprocessors: int | None, "
         "shared_memory: int | None) -> Plan");
});

}  // namespace
}  // namespace tilewright::python
