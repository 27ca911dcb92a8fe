// mhc_reduce and its backward pass, between the public functions and the back ends.
#pragma once

#include "ops/mhc/post/post.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc {

inline constexpr const char* reduce_name = "mhc_reduce";
inline constexpr const char* reduce_backward_name = "mhc_reduce_backward";

struct ReduceInputs {
  TensorView x;
  TensorView h_pre;
};

/// Returns what the result must be.
ResultSpec check_inputs(Checks& check, const ReduceInputs& inputs);

void run_on_cpu(const ReduceInputs& inputs, const MutableTensorView& out, const Context& context);
void run_on_cuda(const ReduceInputs& inputs, const MutableTensorView& out, const Context& context);

void backward_on_cpu(const TensorView& grad, const ReduceInputs& inputs,
                     const MhcReduceGradients& out, const Context& context);
void backward_on_cuda(const TensorView& grad, const ReduceInputs& inputs,
                      const MhcReduceGradients& out, const Context& context);

Array<Sum> reference(const ReduceInputs& inputs);

struct ReduceGradients {
  Array<Sum> x;
  Array<Sum> h_pre;
};

ReduceGradients backward_reference(const TensorView& grad, const ReduceInputs& inputs);

}  // namespace tilewright::mhc
