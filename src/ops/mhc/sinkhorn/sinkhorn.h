// mhc_sinkhorn and its backward pass, between the public functions and the back ends.
#pragma once

#include "ops/mhc/post/post.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc {

inline constexpr const char* sinkhorn_name = "mhc_sinkhorn";
inline constexpr const char* sinkhorn_backward_name = "mhc_sinkhorn_backward";

inline constexpr int max_streams = 8;
inline constexpr int max_iters = 1000;

void check_options(const Checks& check, const MhcOptions& options);

struct SinkhornJob {
  TensorView logits;
  MhcOptions options;
  std::optional<TensorView> grad = std::nullopt;  ///< Given for the backward pass.

  const char* op() const { return grad ? sinkhorn_backward_name : sinkhorn_name; }
};

/// Checks the inputs.
ResultSpec result_spec(const SinkhornJob& job);

void run_on_cpu(const SinkhornJob& job, const MutableTensorView& out, const Context& context);
void run_on_cuda(const SinkhornJob& job, const MutableTensorView& out, const Context& context);

Array<Sum> reference(const SinkhornJob& job);

}  // namespace tilewright::mhc
