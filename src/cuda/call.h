// A GPU's side of one operator call: its device, stream and temporary memory.
#pragma once

#include "core/layout.h"
#include "core/staging.h"
#include "cuda/contexts.h"
#include "cuda/devices.h"
#include "cuda/rows.h"
#include "tilewright/context.h"

namespace tilewright::cuda {

// The order of the bases matters. `Staging` is destroyed first, so scratch memory is freed while
// the context is still current.
class Call final : public Stream, public DeviceState, public Staging {
 public:
  /// Calls `body(call)`, and then enqueues the delivery of its outputs. This is the only way to get
  /// a `Call`, so no driver can forget the delivery.
  template <class Body>
  static void run(const char* op, Device device, const Context& context, const Body& body) {
    Call call(op, device, context);
    body(call);
    call.deliver_outputs();
  }

 private:
  Call(const char* op, Device device, const Context& context)
      : Stream(op, usable_device(op, device.index), context.stream),
        DeviceState(use_context(*this)),
        Staging(context.scratch != nullptr ? *context.scratch : *this) {}

  void copy(const TensorView& from, const MutableTensorView& to) const override;
};

/// Enqueues a kernel that only reads `view`, which must be dense and 16-byte aligned. Benchmarks
/// compare the operators with its rate. If `parity` is not null, the kernel XORs every word of the
/// whole vectors into it.
void plain_read(const Call& call, const TensorView& view, uint32_t* parity = nullptr);

}  // namespace tilewright::cuda
