// A GPU's side of one operator call: its device, stream and temporary memory.
#pragma once

#include "core/layout.h"
#include "core/staging.h"
#include "cuda/devices.h"
#include "cuda/rows.h"
#include "tilewright/context.h"

namespace tilewright::cuda {

// In this order, scratch memory goes back while the device is still current.
class Call final : public DeviceState, public Stream, public Staging {
 public:
  /// Calls `body(call)`, and then enqueues the delivery of its outputs. This is the only way to get
  /// a `Call`, so that no driver can forget to.
  template <class Body>
  static void run(const char* op, Device device, const Context& context, const Body& body) {
    Call call(op, device, context);
    body(call);
    call.deliver_outputs();
  }

 private:
  Call(const char* op, Device device, const Context& context)
      : DeviceState(use_device(op, device.index)),
        Stream(op, device.index, context.stream),
        Staging(context.scratch != nullptr ? *context.scratch : *this) {}

  void copy(const TensorView& from, const MutableTensorView& to) const override;
};

/// Enqueues the plainest read of `view`, which is dense and 16-byte aligned. Benchmarks hold the
/// operators to its rate. `parity`, if not null, takes in the exclusive or of all whole vectors'
/// words.
void plain_read(const Call& call, const TensorView& view, uint32_t* parity = nullptr);

}  // namespace tilewright::cuda
