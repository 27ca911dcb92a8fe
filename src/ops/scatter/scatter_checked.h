// The two steps of a call of a scatter reduction or softmax, as ops/checked.h describes them.
#pragma once

#include "ops/checked.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

/// A tensor with a slice for each row along `dim`, and the index that sorts those into segments.
struct RowInputs {
  TensorView src;
  ScatterIndex index;
  int64_t dim;
  const char* name = "src";  ///< What messages call `src`.
};

struct ReduceInputs {
  RowInputs rows;
  Reduction reduction;
};

struct SoftmaxInputs {
  RowInputs rows;
};

// Each returns the scattered axis, along which a reduction's result differs from `src`.
int check_inputs(Checks& check, const ReduceInputs& inputs);
int check_inputs(Checks& check, const SoftmaxInputs& inputs);

// Each describes a tensor with a slice for each segment. Without `dim_size` it reads the index to
// find the largest entry.
ResultSpec segments_spec(const Checked<ReduceInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context);
ResultSpec segments_spec(const Checked<SoftmaxInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context);

void check_results_and_run(const Checked<ReduceInputs>& checked, const MutableTensorView& out,
                           const ScatterOptions& options, const Context& context);
void check_results_and_run(const Checked<SoftmaxInputs>& checked, const MutableTensorView& out,
                           const ScatterSoftmax& kind, const Context& context);

}  // namespace tilewright::scatter
