// mhc_post, between the public function and the back ends.
#pragma once

#include <optional>

#include "core/checks.h"
#include "core/reference.h"
#include "tilewright/context.h"

namespace tilewright::mhc {

inline constexpr const char* op_name = "mhc_post";

struct Shape {
  int64_t tokens;
  int64_t streams;  ///< n
  int64_t width;    ///< D
};

/// Of streams [..., n, D].
inline Shape shape_of(const TensorView& x) {
  return {product(slice(x.shape, 0, x.rank() - 2)), x.shape[x.rank() - 2], x.shape[x.rank() - 1]};
}

/// The shape of a tensor that has `tail` for each token of `x`.
inline Dims per_token(const TensorView& x, const Dims& tail) {
  return joined(slice(x.shape, 0, x.rank() - 2), tail);
}

struct Inputs {
  TensorView x;
  std::optional<TensorView> h_res;
  TensorView h_out;
  TensorView h_post;

  int token_axes() const { return x.rank() - 2; }
  Shape shape() const { return shape_of(x); }
};

void check_streams(Checks& check, const TensorView& x);
void check_inputs(Checks& check, const Inputs& inputs);

/// Checks the inputs.
ResultSpec result_spec(const Inputs& inputs);

void run_on_cpu(const Inputs& inputs, const MutableTensorView& out, const Context& context);
void run_on_cuda(const Inputs& inputs, const MutableTensorView& out, const Context& context);

Array<Sum> reference(const Inputs& inputs);

}  // namespace tilewright::mhc
