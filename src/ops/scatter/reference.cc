#include <algorithm>

#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

Array<Sum> div_reference(const TensorView& src_view, const TensorView& count_view) {
  const Array<double> src = to_doubles(src_view);
  const Array<double> count = to_doubles(count_view);
  Array<Sum> out(src.size());
  for (int64_t i = 0; i < src.size(); ++i) {
    const double divisor = count[i / (src.size() / count.size())];
    out[i].add(divisor != 0 ? src[i] / divisor : src[i]);
  }
  return out;
}

Array<Sum> mean_reference(const TensorView& src_view, const TensorView& index_view,
                          const TensorView& out_view, int dim, bool include_out) {
  const int axis = dim < 0 ? dim + src_view.rank() : dim;
  const int64_t length = src_view.shape[axis];
  const int64_t segments = out_view.shape[axis];
  const int64_t inner = product(slice(src_view.shape, axis + 1, src_view.rank()));
  const Array<double> src = to_doubles(src_view);
  const Array<double> index = to_doubles(broadcast_index(index_view, src_view.shape, axis));

  Array<Sum> out(element_count(out_view));
  Array<int64_t> count(out.size());
  if (include_out) {
    const Array<double> before = to_doubles(out_view);
    for (int64_t i = 0; i < out.size(); ++i) out[i].add(before[i]);
  }
  for (int64_t i = 0; i < src.size(); ++i) {
    const int64_t outer = i / inner / length;
    const auto segment = static_cast<int64_t>(index[i]);
    const int64_t target = (((outer * segments) + segment) * inner) + (i % inner);
    out[target].add(src[i]);
    ++count[target];
  }
  for (int64_t i = 0; i < out.size(); ++i) {
    out[i] = out[i].times(1.0 / static_cast<double>(std::max<int64_t>(count[i], 1)));
  }
  return out;
}

}  // namespace tilewright::scatter
