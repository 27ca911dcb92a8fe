// The two steps of a call of each MX product, as ops/checked.h describes them.
#pragma once

#include "ops/checked.h"
#include "ops/mx/matmul/grouped_matmul.h"

namespace tilewright::mx {

struct BackwardInputs {
  TensorView grad;
  MXTensor b;
};

struct GroupedBackwardInputs {
  TensorView grad;
  MXTensor b;
  TensorView offsets;
};

// Each returns the shapes of its results. The caller chooses their dtypes.
Dims check_inputs(Checks& check, const MatmulInputs& inputs);
Dims check_inputs(Checks& check, const GroupedInputs& inputs);
GradientShapes check_inputs(Checks& check, const BackwardInputs& inputs);
GradientShapes check_inputs(Checks& check, const GroupedBackwardInputs& inputs);

void check_results_and_run(const Checked<MatmulInputs>& checked, const MutableTensorView& out,
                           const Context& context);
void check_results_and_run(const Checked<GroupedInputs>& checked, const MutableTensorView& out,
                           const Context& context);
void check_results_and_run(const Checked<BackwardInputs>& checked, const MatmulGradients& out,
                           const Context& context);
void check_results_and_run(const Checked<GroupedBackwardInputs>& checked,
                           const MatmulGradients& out, const Context& context);

}  // namespace tilewright::mx
