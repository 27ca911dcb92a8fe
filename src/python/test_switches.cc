// Every export that only tests and the tools that check the library use.
#include "test_switches.h"

#include <nanobind/stl/string_view.h>

#include <utility>

#include "cuda/devices.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

void use_isa(std::string_view name) {
  test_switches::use_isa(cpu::supported_isa_named(name, "use_isa"));
}

void use_tier(std::string_view name) {
  test_switches::cuda_tier = cuda::tier_named(name, "use_tier");
}

/// Returns the value that it replaces.
template <auto setting>
int64_t set(int64_t bytes) {
  return std::exchange(test_switches::machine().*setting, bytes);
}

const Exports exports([](nb::module_& module) {
  define(module, use_isa, "use_isa(name: str) -> None");
  define(module, use_tier, "use_tier(name: str) -> None");
  define(module, set<&cpu::Machine::bytes_per_worker>, "set_bytes_per_worker(count: int) -> int");
  define(module, set<&cpu::Machine::fast_memory>, "set_fast_memory(count: int) -> int");
  define(module, set<&cpu::Machine::streaming_bytes>, "set_streaming_bytes(count: int) -> int");
  define(module, allocate_with, "allocate_with(empty: Callable[..., Tensor] | None) -> None");
});

}  // namespace
}  // namespace tilewright::python
