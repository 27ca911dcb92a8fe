// The GPU's plan for the conversions.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/convert/convert.h"

namespace tilewright::mx {

struct CudaConversionPlan {
  const char* op;
  int64_t rows;  ///< Dense rows of whole blocks count as one.
  int64_t k;
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaConversionPlan make_cuda_conversion_plan(const char* op, int64_t rows, int64_t k,
                                             bool dense = true);

}  // namespace tilewright::mx
