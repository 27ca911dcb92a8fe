// Moves the values of neighbouring tokens between a `PerToken` and a vector, for `.simd.cc` files.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/mhc/sinkhorn/cpu/sinkhorn_kernels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

TILEWRIGHT_INLINE F32 get(const mhc::on_cpu::PerToken& values, int64_t first) {
  return load_vector<F32>(values.of + first);
}

TILEWRIGHT_INLINE void put(mhc::on_cpu::PerToken& values, int64_t first, F32 vector) {
  store_vector(values.of + first, vector);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
