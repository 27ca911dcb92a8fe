// The export of mx_fit, on which tilewright/_rounding.py is built.
#include "ops/mx/fit/fit.h"
#include "python/exports.h"
#include "python/mx_format.h"

namespace tilewright::python {
namespace {

using namespace mx;

/// Returns the data and the block scales. `feedback` is (order, factor) or None.
nb::tuple fit(nb::handle weight, nb::handle format, nb::handle feedback) {
  Call call(fit_name);
  FitInputs inputs{call.input("weight", weight), format_of(call, format)};
  if (!feedback.is_none()) {
    const auto [order, factor] = items_of<2>(feedback);
    inputs.feedback = {call.input("order", order), call.input("factor", factor)};
  }
  const Checked checked(fit_name, inputs);
  const Call::Output data = call.allocate(checked.specs().data);
  const Call::Output scale = call.allocate(checked.specs().scale);
  call.run([&](const Context& context) {
    check_results_and_run(checked, {data.view, scale.view}, context);
  });
  return nb::make_tuple(data.object, scale.object);
}

const Exports exports([](nb::module_& module) {
  define(module, fit,
         "mx_fit(weight: Array, format: str, "
         "feedback: tuple[Array, Array] | None) -> tuple[Array, Array]");
});

}  // namespace
}  // namespace tilewright::python
