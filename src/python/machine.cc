// The exports to Python that describe the CPU, set its threads and measure its memory.
#include "cpu/machine.h"

#include "core/build.h"
#include "cpu/ceiling.h"
#include "cpu/parallel.h"
#include "cuda/call.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

void set_threads(nb::handle n) { set_num_threads(Call("set_num_threads").small_integer("n", n)); }

nb::dict machine_info() {
  follow_torch_threads();
  nb::list isas;
  for (const cpu::Isa isa : cpu::supported_isas()) isas.append(std::string(name_of(isa)));
  nb::dict info;
  info["isa"] = std::string(name_of(cpu::machine().isa));
  info["supported_isas"] = isas;
  info["threads"] = cpu::thread_count({});
  info["fast_memory"] = cpu::machine().fast_memory;
  info["compiler"] = TILEWRIGHT_COMPILER;
  return info;
}

/// The benchmark times this and `copy_bytes` to learn how fast the memory can be.
int read_bytes(nb::handle data) {
  Call call("plain_read");
  const TensorView view = call.input("data", data);
  if (is_gpu(view.device)) {
    if constexpr (has_cuda) {
      call.run([&](const Context& context) { cuda::plain_read(view, nullptr, context); });
    }
    return 0;
  }
  return cpu::plain_read(view.data, byte_count(view));
}

void copy_bytes(nb::handle from, nb::handle to) {
  Call call("plain_copy");
  const TensorView source = call.input("from", from);
  const MutableTensorView target =
      call.output(to, [&] { return ResultSpec{source.dtype, source.shape}; }).view;
  cpu::plain_copy(source.data, target.data, std::min(byte_count(source), byte_count(target)));
}

// The switches below are for tests. Each `set_` function returns the value that it replaced.

void use_isa(const std::string& name) {
  cpu::Machine& machine = cpu::machine();
  machine.isa = cpu::supported_isa_named(name, "use_isa");
  machine.fast_bfloat16_dot = cpu::has_fast_bfloat16_dot(machine.isa);
}

template <auto setting>
int64_t set(int64_t bytes) {
  return std::exchange(cpu::machine().*setting, bytes);
}

const Exports exports([](nb::module_& module) {
  module.attr("version") = TILEWRIGHT_VERSION;
  define(module, set_threads, "set_num_threads(n: int) -> None");
  define(module, machine_info, "machine_info() -> dict[str, Any]");
  define(module, read_bytes, "plain_read(data: Tensor) -> int");
  define(module, copy_bytes, "plain_copy(source: Tensor, target: Tensor) -> None");

  define(module, use_isa, "use_isa(name: str) -> None");
  define(module, set<&cpu::Machine::bytes_per_worker>, "set_bytes_per_worker(count: int) -> int");
  define(module, set<&cpu::Machine::fast_memory>, "set_fast_memory(count: int) -> int");
  define(module, set<&cpu::Machine::streaming_bytes>, "set_streaming_bytes(count: int) -> int");
  define(module, allocate_with, "allocate_with(empty: Callable[..., Tensor] | None) -> None");
});

}  // namespace
}  // namespace tilewright::python
