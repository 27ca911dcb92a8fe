// The two steps of a call in the scatter family, as ops/checked.h describes them.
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

/// The backward pass of a reduction. That of a sum is also the forward pass of a gather.
struct ExpandInputs {
  TensorView segments;  ///< It has a slice for each segment along `dim`.
  ScatterIndex index;
  int64_t dim;
  Reduction reduction;

  bool gathers() const { return reduction == Reduction::sum; }
  Argument argument() const { return {gathers() ? "src" : "grad", segments}; }
};

struct PlanInputs {
  TensorView index;
};

// Each returns the scattered axis, along which a reduction's result differs from `src`.
int check_inputs(Checks& check, const ReduceInputs& inputs);
int check_inputs(Checks& check, const SoftmaxInputs& inputs);
int check_inputs(Checks& check, const ExpandInputs& inputs);
int check_inputs(Checks& check, const PlanInputs& inputs);

// Each describes a tensor with a slice for each segment. Without `dim_size` it reads the index to
// find the largest entry.
ResultSpec segments_spec(const Checked<ReduceInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context);
ResultSpec segments_spec(const Checked<SoftmaxInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context);

/// The number of segments, found in the same way.
int64_t planned_segments(const Checked<PlanInputs>& checked, std::optional<int64_t> dim_size,
                         const Context& context);

/// Throws unless each entry of a one-axis index on the CPU is in [0, segments).
void check_entries(const Checked<PlanInputs>& checked, int64_t segments, const Context& context);

/// Describes a tensor with a slice for each row. Without `length`, the index gives it.
ResultSpec rows_spec(const Checked<ExpandInputs>& checked, std::optional<int64_t> length,
                     const Context& context);

void check_results_and_run(const Checked<ReduceInputs>& checked, const MutableTensorView& out,
                           const ScatterOptions& options, const Context& context);
void check_results_and_run(const Checked<SoftmaxInputs>& checked, const MutableTensorView& out,
                           const ScatterSoftmax& kind, const Context& context);
void check_results_and_run(const Checked<ExpandInputs>& checked, const MutableTensorView& out,
                           const ScatterSaved& saved, const Context& context);
void check_results_and_run(const Checked<PlanInputs>& checked, int64_t segments,
                           const MutableTensorView& plan, const Context& context);

/// The backward pass of a softmax, where `checked` holds the gradient of `result`.
void check_results_and_run(const Checked<SoftmaxInputs>& checked, const TensorView& result,
                           const MutableTensorView& grad_src, const ScatterSoftmax& kind,
                           const Context& context);

}  // namespace tilewright::scatter
