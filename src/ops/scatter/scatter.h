// The scatter family, between the public functions and the back ends. `op` is the name that the
// caller knows the operator by, and must outlive any work on a GPU.
#pragma once

#include <optional>

#include "core/checks.h"
#include "core/reference.h"
#include "ops/back_ends.h"
#include "tilewright/scatter.h"

namespace tilewright::scatter {

inline constexpr const char* div_name = "scatter_mean_div";
inline constexpr const char* mean_name = "scatter_mean";
inline constexpr const char* plan_name = "ScatterPlan";
inline constexpr const char* softmax_backward_name = "scatter_softmax_backward";

inline constexpr DTypeSet reals = floats | DTypeSet{DType::float64};
inline constexpr DTypeSet numbers =
    reals | DTypeSet{DType::int8,  DType::int16,  DType::int32, DType::int64,
                     DType::uint8, DType::uint16, DType::uint32};

constexpr bool has_arg(Reduction reduction) {
  return reduction == Reduction::min || reduction == Reduction::max;
}

constexpr DTypeSet dtypes_for(Reduction reduction) {
  return reduction == Reduction::std || reduction == Reduction::logsumexp ? reals : numbers;
}

/// Rows as [batches, length, width], and segments as [batches, segments, width].
struct Shape {
  int64_t batches;
  int64_t length;
  int64_t width;  ///< Trailing elements that share an index.
  int64_t segments;
};

/// Whether so few segments can have rows that finding those costs less than a pass over all.
constexpr bool is_sparse(const Shape& shape) {
  if (shape.batches == 0 || shape.width == 0) return false;
  // Finding a row's segment costs about as much as four slices and four more elements. The last
  // term leaves the tiniest calls alone.
  return shape.segments >
         ((4 + (4 / shape.width)) * shape.length) + (64 / shape.width / shape.batches);
}

/// Checks the inputs.
ResultSpec div_result_spec(const TensorView& src, const TensorView& count);

void run_div(cpu::Call& call, const TensorView& src, const TensorView& count,
             const MutableTensorView& out);
void run_div(cuda::Call& call, const TensorView& src, const TensorView& count,
             const MutableTensorView& out);

/// Checks the inputs, and describes a tensor with a slice for each segment. Without `dim_size` it
/// reads the largest index.
ResultSpec segments_spec(const char* op, const TensorView& src, DTypeSet dtypes,
                         const ScatterIndex& index, int64_t dim, std::optional<int64_t> dim_size,
                         const Context& context);

constexpr const char* softmax_name(bool log) {
  return log ? "scatter_log_softmax" : "scatter_softmax";
}

// The references take a plain index, and `out` for the result's shape and any starting values.

Array<Sum> div_reference(const TensorView& src, const TensorView& count);

struct Reduced {
  Array<Sum> values;
  Array<int64_t> arg;
};

Reduced reduce_reference(const TensorView& src, const TensorView& index, const TensorView& out,
                         Reduction reduction, int dim, const ScatterOptions& options);

Array<Sum> reduce_backward_reference(const TensorView& grad, const TensorView& src,
                                     const TensorView& index, const TensorView& out,
                                     Reduction reduction, int dim, const ScatterOptions& options);

Array<Sum> softmax_reference(const TensorView& src, const TensorView& index,
                             const ScatterSoftmax& kind, int dim);

Array<Sum> softmax_backward_reference(const TensorView& grad, const TensorView& result,
                                      const TensorView& index, const ScatterSoftmax& kind, int dim);

}  // namespace tilewright::scatter
