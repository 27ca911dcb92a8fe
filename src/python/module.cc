// The extension module tilewright._core: it gathers the families' exports, and turns the library's
// errors into Python's.
#include <nanobind/stl/vector.h>

#include "python/exports.h"

namespace tilewright::python {
namespace {

constinit const Exports* all_exports = nullptr;

void translate_errors(const std::exception_ptr& thrown, void* /*payload*/) {
  // Messages quote environment variables, which need not be UTF-8.
  const auto raise = [](PyObject* type, const Error& error) {
    PyErr_Format(type, "%s", error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  } catch (const IndexError& error) {
    raise(PyExc_IndexError, error);
  } catch (const ValueError& error) {
    raise(PyExc_ValueError, error);
  } catch (const DeviceError& error) {
    raise(PyExc_RuntimeError, error);
  }
}

/// PyTorch's dispatcher has C++ frames too, so the exit must wait for a call that goes through it.
nb::object finish_before_exit(nb::handle function, nb::handle arguments) {
  const CallInProgress in_progress;
  return function(*arguments);
}

}  // namespace

std::string positional_definition(std::string_view signature) {
  std::string definition = text("def ", signature);
  if (definition.find(':') != std::string::npos) definition.insert(definition.rfind(')'), ", /");
  return definition;
}

Exports::Exports(void (*definer)(nb::module_&)) noexcept
    : define(definer), next(std::exchange(all_exports, this)) {}

nb::dict to_python(const PlanSummary& summary) {
  nb::list shares;
  for (int64_t worker = 0; worker < summary.split.workers; ++worker) {
    const Range units = summary.split.share(worker);
    nb::dict share;
    share["first"] = units.begin;
    share["count"] = units.size();
    share["description"] = summary.shares[static_cast<std::size_t>(worker)];
    shares.append(share);
  }
  nb::dict plan;
  plan["op"] = summary.op;
  plan["unit"] = summary.unit;
  plan["units"] = summary.split.units;
  plan["workers"] = summary.split.workers;
  plan["tile"] = summary.tile;
  plan["tile_bytes"] = summary.tile_bytes;
  plan["notes"] = summary.notes;
  plan["shares"] = shares;
  plan["text"] = text(summary);
  return plan;
}

nb::bytes to_python(const Array<Sum>& sums) {
  static_assert(sizeof(Sum) == 2 * sizeof(double));
  return nb::bytes(sums.size() > 0 ? &sums[0] : nullptr,
                   static_cast<std::size_t>(sums.size()) * sizeof(Sum));
}

}  // namespace tilewright::python

NB_MODULE(_core, module) {
  using namespace tilewright::python;
  load_adapter();
  wait_for_calls_at_exit();
  define(module, finish_before_exit,
         "finish_before_exit(function: Callable[..., Result], arguments: tuple[object, ...]) "
         "-> Result");
  nb::register_exception_translator(translate_errors);
  for (const Exports* exports = all_exports; exports != nullptr; exports = exports->next) {
    exports->define(module);
  }
}
