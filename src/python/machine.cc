// The exports to Python that describe the CPU, set its threads and measure its memory.
#include "cpu/machine.h"

#include "cpu/ceiling.h"
#include "cpu/parallel.h"
#include "ops/dispatch.h"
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
void read_bytes(nb::handle data) {
  Call call("plain_read");
  const TensorView view = call.input("data", data);
  call.run([&](const Context& context) {
    dispatch("plain_read", view.device, context, [&](auto& device) { plain_read(device, view); });
  });
}

void copy_bytes(nb::handle from, nb::handle to) {
  Call call("plain_copy");
  const TensorView source = call.input("from", from);
  const MutableTensorView target =
      call.output(to, [&] { return ResultSpec{source.dtype, source.shape}; }).view;
  dispatch("plain_copy", source.device, {}, [&](const cpu::Call& device) {
    plain_copy(device, source.data, target.data, std::min(byte_count(source), byte_count(target)));
  });
}

const Exports exports([](nb::module_& module) {
  module.attr("version") = TILEWRIGHT_VERSION;
  define(module, set_threads, "set_num_threads(n: int) -> None");
  define(module, machine_info, "machine_info() -> dict[str, Any]");
  define(module, read_bytes, "plain_read(data: Tensor) -> None");
  define(module, copy_bytes, "plain_copy(source: Tensor, target: Tensor) -> None");
});

}  // namespace
}  // namespace tilewright::python
