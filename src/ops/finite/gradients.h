// gradient_report, check_and_unscale and clip_to_norm, between the public functions and the back
// ends.
//
// Each tensor is cut into chunks of a fixed size. The norm of a list is the norm of its chunks'
// norms, which a float64 holds whenever it can hold the result.
#pragma once

#include <span>

#include "ops/back_ends.h"
#include "ops/finite/tally.h"
#include "tilewright/finite.h"

namespace tilewright::finite {

inline constexpr const char* report_name = "gradient_report";
inline constexpr const char* unscale_name = "check_and_unscale";
inline constexpr const char* clip_name = "clip_to_norm";

struct ReportJob {
  std::span<const TensorView> tensors;
  const MutableTensorView& norm;
  const NonFiniteCounts& counts;
  double norm_type;
};

/// With `counts`, the job is check_and_unscale, and `scalar` is inv_scale. Without them, the job is
/// clip_to_norm, and `scalar` is the norm.
struct ScaleJob {
  std::span<const MutableTensorView> tensors;
  const TensorView& scalar;
  const NonFiniteCounts* counts;
  double max_norm;
};

void run(cpu::Call& call, const ReportJob& job);
void run(cpu::Call& call, const ScaleJob& job);
void run(cuda::Call& call, const ReportJob& job);
void run(cuda::Call& call, const ScaleJob& job);

Counts reference_counts(const TensorView& tensor);
double reference_norm(std::span<const TensorView> tensors, double norm_type);

}  // namespace tilewright::finite
