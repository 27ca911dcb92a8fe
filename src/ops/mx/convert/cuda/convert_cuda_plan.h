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

/// Every `joined` rows are treated as one long row, so that fewer lanes idle at the ends of rows.
/// By default the matrix is assumed to be dense, so all its rows are joined if they are whole
/// blocks.
CudaConversionPlan make_cuda_conversion_plan(const char* op, int64_t rows, int64_t k,
                                             std::optional<int64_t> joined = std::nullopt);

}  // namespace tilewright::mx::on_cuda
