// The specification of mhc_post and of its backward pass.
#include "ops/mhc/post/post_backward.h"

namespace tilewright::mhc {

Array<Sum> reference(const PostInputs& inputs) {
  const auto [tokens, n, width] = inputs.shape();
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_res = inputs.h_res ? to_doubles(*inputs.h_res) : Array<double>(0);
  const Array<double> h_out = to_doubles(inputs.h_out);
  const Array<double> h_post = to_doubles(inputs.h_post);

  Array<Sum> out(x.size());
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t d = 0; d < width; ++d) {
        Sum& sum = out[(((t * n) + i) * width) + d];
        sum.add(h_post[(t * n) + i] * h_out[(t * width) + d]);
        for (int64_t j = 0; j < n; ++j) {
          const double stream = x[(((t * n) + j) * width) + d];
          if (inputs.h_res) {
            sum.add(h_res[(((t * n) + j) * n) + i] * stream);
          } else if (j == i) {
            sum.add(stream);
          }
        }
      }
    }
  }
  return out;
}

PostGradients backward_reference(const TensorView& grad_view, const PostInputs& inputs) {
  const auto [tokens, n, width] = inputs.shape();
  const Array<double> grad = to_doubles(grad_view);
  const Array<double> x = to_doubles(inputs.x);
  const Array<double> h_res = inputs.h_res ? to_doubles(*inputs.h_res) : Array<double>(0);
  const Array<double> h_out = to_doubles(inputs.h_out);
  const Array<double> h_post = to_doubles(inputs.h_post);

  PostGradients out{Array<Sum>(x.size()), Array<Sum>(h_res.size()), Array<Sum>(h_out.size()),
                    Array<Sum>(h_post.size())};
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t d = 0; d < width; ++d) {
        const double g = grad[(((t * n) + i) * width) + d];
        out.h_out[(t * width) + d].add(h_post[(t * n) + i] * g);
        out.h_post[(t * n) + i].add(h_out[(t * width) + d] * g);
        for (int64_t j = 0; j < n; ++j) {
          const int64_t element = (((t * n) + j) * width) + d;
          const int64_t weight = (((t * n) + j) * n) + i;
          if (inputs.h_res) {
            out.x[element].add(h_res[weight] * g);
            out.h_res[weight].add(x[element] * g);
          } else if (j == i) {
            out.x[element].add(g);
          }
        }
      }
    }
  }
  return out;
}

}  // namespace tilewright::mhc
