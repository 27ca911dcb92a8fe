// scatter_mean_div and scatter_mean, between the public functions and the back ends.
#pragma once

#include <optional>

#include "core/checks.h"
#include "core/reference.h"
#include "tilewright/scatter.h"

namespace tilewright::scatter {

inline constexpr const char* div_name = "scatter_mean_div";
inline constexpr const char* mean_name = "scatter_mean";

/// Checks the inputs.
ResultSpec div_result_spec(const TensorView& src, const TensorView& count);

void div_on_cpu(const TensorView& src, const TensorView& count, const MutableTensorView& out,
                const Context& context);

void div_on_cuda(const TensorView& src, const TensorView& count, const MutableTensorView& out,
                 const Context& context);

Array<Sum> div_reference(const TensorView& src, const TensorView& count);

/// src as [batches, length, width] and out as [batches, segments, width].
struct Shape {
  int64_t batches;
  int64_t length;
  int64_t width;  ///< Trailing elements that share an index.
  int64_t segments;
};

/// Checked arguments, with `batch_axes` axes, then the scattered one, then those of a row.
struct Problem {
  Shape shape;
  int batch_axes;
  TensorView src;
  TensorView index;  ///< [batch axes..., length], or [length] if all batches share it.

  // For naming a bad index: the caller's tensor, and the strides that turn a position in `index`
  // into a row-major one in that.
  TensorView given_index;
  Dims given_strides;

  MutableTensorView out;
  ScatterOptions options;
};

/// Checks the inputs. Without `dim_size` it reads the largest index.
ResultSpec mean_result_spec(const TensorView& src, const TensorView& index, int64_t dim,
                            std::optional<int64_t> dim_size, const Context& context);

/// `index` with the shape of `src`, by torch_scatter's rules. It must have passed the checks.
TensorView broadcast_index(const TensorView& index, const Dims& src_shape, int axis);

/// -1 if there is none that is not negative.
int64_t largest_index_on_cpu(const TensorView& index, const Context& context);

/// The same, after waiting for the stream. Throws if it is `limit` or more.
int64_t largest_index_on_cuda(const TensorView& index, int64_t limit, const Context& context);

/// Skips the rows whose index is out of range, and leaves the error for a later call to throw.
void mean_on_cuda(const Problem& problem, const Context& context);

/// Returns false, and writes nothing, if an index is out of range.
[[nodiscard]] bool mean_on_cpu(const Problem& problem, const Context& context);

/// `out` gives the result's shape, and its starting values if `include_out`.
Array<Sum> mean_reference(const TensorView& src, const TensorView& index, const TensorView& out,
                          int dim, bool include_out);

}  // namespace tilewright::scatter
