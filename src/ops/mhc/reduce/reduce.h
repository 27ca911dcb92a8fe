// mhc_reduce and its backward pass, between the public functions and the back ends.
#pragma once

#include "core/reference.h"
#include "ops/back_ends.h"
#include "ops/checked.h"
#include "ops/mhc/streams.h"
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
void check_results_and_run(const Checked<ReduceInputs>& checked, const MutableTensorView& out,
                           const Context& context);

void run(cpu::Call& call, const ReduceInputs& inputs, const MutableTensorView& out);
void run(cuda::Call& call, const ReduceInputs& inputs, const MutableTensorView& out);

void run_backward(cpu::Call& call, const TensorView& grad, const ReduceInputs& inputs,
                  const MhcReduceGradients& out);
void run_backward(cuda::Call& call, const TensorView& grad, const ReduceInputs& inputs,
                  const MhcReduceGradients& out);

Array<Sum> reference(const ReduceInputs& inputs);

struct ReduceGradients {
  Array<Sum> x;
  Array<Sum> h_pre;
};

ReduceGradients backward_reference(const TensorView& grad, const ReduceInputs& inputs);

}  // namespace tilewright::mhc
