// The specification of mhc_reduce and of its backward pass.
#include "ops/mhc/reduce/reduce.h"

namespace tilewright::mhc {

Array<Sum> reference(const ReduceInputs& inputs) {
  const auto [tokens, n, width] = shape_of(inputs.x);
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_pre = to_doubles(inputs.h_pre);
  Array<Sum> out(tokens * width);
  for (int64_t stream = 0; stream < tokens * n; ++stream) {
    for (int64_t d = 0; d < width; ++d) {
      out[(stream / n * width) + d].add(h_pre[stream] * x[(stream * width) + d]);
    }
  }
  return out;
}

ReduceGradients backward_reference(const TensorView& grad_view, const ReduceInputs& inputs) {
  const auto [tokens, n, width] = shape_of(inputs.x);
  const Array<double> grad = to_doubles(grad_view);
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_pre = to_doubles(inputs.h_pre);
  ReduceGradients out{Array<Sum>(x.size()), Array<Sum>(h_pre.size())};
  for (int64_t stream = 0; stream < tokens * n; ++stream) {
    for (int64_t d = 0; d < width; ++d) {
      const double g = grad[(stream / n * width) + d];
      out.x[(stream * width) + d].add(h_pre[stream] * g);
      out.h_pre[stream].add(x[(stream * width) + d] * g);
    }
  }
  return out;
}

}  // namespace tilewright::mhc
