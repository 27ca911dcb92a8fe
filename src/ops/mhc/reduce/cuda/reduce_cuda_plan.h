// How a GPU's threads share the work of mhc_reduce.
#pragma once

#include "ops/mhc/cuda/column_plan.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"
#include "ops/mhc/streams.h"

namespace tilewright::mhc::on_cuda {

/// A thread takes one vector of the result.
inline cuda::Launch reduce_launch(const Shape& shape, DType dtype) {
  return cuda::per_thread("reduce", shape.tokens * vectors_in(shape.width, dtype), reduce_threads);
}

}  // namespace tilewright::mhc::on_cuda
