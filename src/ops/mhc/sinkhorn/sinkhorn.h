// mhc_sinkhorn and its backward pass, between the public functions and the back ends.
#pragma once

#include "core/reference.h"
#include "ops/back_ends.h"
#include "ops/mhc/streams.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc {

inline constexpr const char* sinkhorn_name = "mhc_sinkhorn";
inline constexpr const char* sinkhorn_backward_name = "mhc_sinkhorn_backward";

inline constexpr int max_streams = 8;
inline constexpr int max_iters = 1000;

/// The most tokens whose matrices a CPU iterates side by side, one to a lane. mhc_pre also takes
/// this many through each pass over its weight.
inline constexpr int64_t max_block = 16;

void check_options(const Checks& check, const MhcOptions& options);

struct SinkhornJob {
  TensorView logits;
  MhcOptions options;
  std::optional<TensorView> grad = std::nullopt;  ///< Given for the backward pass.

  const char* op() const { return grad ? sinkhorn_backward_name : sinkhorn_name; }
};

void run(cpu::Call& call, const SinkhornJob& job, const MutableTensorView& out);
void run(cuda::Call& call, const SinkhornJob& job, const MutableTensorView& out);

Array<Sum> reference(const SinkhornJob& job);

}  // namespace tilewright::mhc
