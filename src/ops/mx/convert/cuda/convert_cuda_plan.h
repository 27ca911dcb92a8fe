// The GPU's plan for the conversions.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/convert/convert.h"

namespace tilewright::mx::on_cuda {

struct CudaConversionPlan {
  const char* op;
  int64_t rows;  ///< Rows that are joined count as one.
  int64_t k;
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

/// Every `joined` rows are taken as one, so that no lanes are spare at their ends. By default that
/// is all of them if they are whole blocks, as for a dense matrix.
CudaConversionPlan make_cuda_conversion_plan(const char* op, int64_t rows, int64_t k,
                                             std::optional<int64_t> joined = std::nullopt);

}  // namespace tilewright::mx::on_cuda
