// The public gradient_report, check_and_unscale and clip_to_norm: their checks, and the choice of
// back end.
#include "ops/finite/gradients.h"

#include <algorithm>
#include <vector>

#include "ops/dispatch.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright {
namespace {

void check_list(Checks& check, std::span<const TensorView> tensors) {
  int64_t position = 0;
  for (const TensorView& tensor : tensors) {
    check.tensor({{"tensors", position++}, tensor}, finite::scanned_dtypes);
  }
}

/// Checks an argument other than the list, such as the norm. It must share no memory with the list.
void check_companion(Checks& check, const Argument& argument, DType dtype, const Dims& shape,
                     std::span<const TensorView> tensors) {
  check.tensor(argument, {dtype});
  check.shape(argument, shape);
  int64_t position = 0;
  for (const TensorView& tensor : tensors) {
    check.separate(argument, {{"tensors", position++}, tensor});
  }
}

void check_counts(Checks& check, const NonFiniteCounts& counts, const Argument& scalar,
                  std::span<const TensorView> tensors) {
  const TensorView nan_view = counts.nan_count;
  const TensorView inf_view = counts.inf_count;
  const Argument nans{"nan_count", nan_view};
  const Argument infs{"inf_count", inf_view};
  check_companion(check, nans, DType::int64, {std::ssize(tensors)}, tensors);
  check_companion(check, infs, DType::int64, {std::ssize(tensors)}, tensors);
  check.writable(nans, {scalar});
  check.writable(infs, {scalar, nans});
}

/// Checks that no element is in the list twice. Sorting by address leaves few pairs to compare.
void check_distinct(const Checks& check, std::span<const TensorView> tensors) {
  struct Extent {
    Range addresses;
    int64_t position;
    const TensorView* view;

    Argument argument() const { return {{"tensors", position}, *view}; }
  };
  std::vector<Extent> extents;
  for (const TensorView& tensor : tensors) {
    if (element_count(tensor) == 0) continue;
    const int64_t size = size_of(tensor.dtype);
    const int64_t first = reinterpret_cast<std::intptr_t>(tensor.data);
    Range addresses{first, first + size};
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
      (reach < 0 ? addresses.begin : addresses.end) += reach;
    }
    extents.push_back({addresses, &tensor - tensors.data(), &tensor});
  }
  std::ranges::sort(extents, {}, [](const Extent& extent) { return extent.addresses.begin; });
  for (auto lower = extents.begin(); lower != extents.end(); ++lower) {
    check.writable(lower->argument(), {});
    for (auto upper = lower + 1;
         upper != extents.end() && upper->addresses.begin < lower->addresses.end; ++upper) {
      check.separate(upper->argument(), lower->argument());
    }
  }
}

}  // namespace

void gradient_report(std::span<const TensorView> tensors, const MutableTensorView& norm,
                     const NonFiniteCounts& counts, double norm_type, const Context& context) {
  Checks check(finite::report_name);
  const TensorView norm_view = norm;
  check_list(check, tensors);
  check_companion(check, {"norm", norm_view}, DType::float64, {}, tensors);
  check_counts(check, counts, {"norm", norm_view}, tensors);
  if (!(norm_type > 0)) check.fail("norm_type must be positive, got ", norm_type);
  const finite::ReportJob job{tensors, norm, counts, norm_type};
  dispatch(finite::report_name, norm.device, context, [&](auto& call) { finite::run(call, job); });
}

void check_and_unscale(std::span<const MutableTensorView> tensors, const TensorView& inv_scale,
                       const NonFiniteCounts& counts, const Context& context) {
  Checks check(finite::unscale_name);
  const std::vector<TensorView> views(tensors.begin(), tensors.end());
  check_list(check, views);
  check_distinct(check, views);
  check_companion(check, {"inv_scale", inv_scale}, DType::float32, {}, views);
  check_counts(check, counts, {"inv_scale", inv_scale}, views);
  const finite::ScaleJob job{tensors, inv_scale, &counts, 0};
  dispatch(finite::unscale_name, inv_scale.device, context,
           [&](auto& call) { finite::run(call, job); });
}

void clip_to_norm(std::span<const MutableTensorView> tensors, const TensorView& norm,
                  double max_norm, const Context& context) {
  Checks check(finite::clip_name);
  const std::vector<TensorView> views(tensors.begin(), tensors.end());
  check_list(check, views);
  check_distinct(check, views);
  check_companion(check, {"norm", norm}, DType::float64, {}, views);
  if (!(max_norm >= 0)) check.fail("max_norm must be at least 0, got ", max_norm);
  const finite::ScaleJob job{tensors, norm, nullptr, max_norm};
  dispatch(finite::clip_name, norm.device, context, [&](auto& call) { finite::run(call, job); });
}

}  // namespace tilewright
