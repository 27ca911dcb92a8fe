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

const Exports exports([](nb::module_& module) {
  module.attr("version") = TILEWRIGHT_VERSION;
  define_operator(module, "set_num_threads", set_threads);
  module.def("machine_info", machine_info);
  module.def("plain_read", read_bytes);
  module.def("plain_copy", copy_bytes);

  // For tests.
  module.def("use_isa", [](const std::string& name) {
    cpu::Machine& machine = cpu::machine();
    machine.isa = cpu::supported_isa_named(name, "use_isa");
    machine.fast_bfloat16_dot = cpu::has_fast_bfloat16_dot(machine.isa);
  });
  module.def("set_bytes_per_worker",
             [](int64_t bytes) { return std::exchange(cpu::machine().bytes_per_worker, bytes); });
  module.def("set_fast_memory",
             [](int64_t bytes) { return std::exchange(cpu::machine().fast_memory, bytes); });
  module.def("set_streaming_bytes",
             [](int64_t bytes) { return std::exchange(cpu::machine().streaming_bytes, bytes); });
  define_operator(module, "allocate_with", allocate_with);
});

}  // namespace
}  // namespace tilewright::python
