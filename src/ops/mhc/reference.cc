#include "ops/mhc/mhc.h"

namespace tilewright::mhc {

Array<Sum> reference(const Inputs& inputs) {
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

}  // namespace tilewright::mhc
