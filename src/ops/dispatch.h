// The one place where an operator's work goes to the back end that owns its tensors.
#pragma once

#include <concepts>

#include "core/build.h"
#include "core/checks.h"
#include "cpu/call.h"
#include "cuda/call.h"

namespace tilewright {

/// Calls `body(call)` with the `Call` of the back end for `device`, and then delivers the outputs
/// that the body staged.
///
/// A body that takes `auto& call` runs on every back end. One that takes `cpu::Call& call` needs
/// no CUDA code, and tensors on a GPU then get a `DeviceError`.
template <std::invocable<cpu::Call&> Body>
void dispatch(const char* op, Device device, const Context& context, const Body& body) {
  if (device.kind == DeviceKind::cpu) return cpu::Call::run(context, body);
  if constexpr (has_cuda) {
    if constexpr (std::invocable<Body, cuda::Call&>) {
      return cuda::Call::run(op, device, context, body);
    }
  }
  Checks(op).fail<DeviceError>("not available on ", device, ", so its tensors must be on cpu");
}

}  // namespace tilewright
