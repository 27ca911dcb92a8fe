// The calls of the CUDA driver that tilewright makes.
#pragma once

#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): CUDA chose the names

using cuuint32_t = std::uint32_t;
using cuuint64_t = std::uint64_t;

inline constexpr int CUDA_SUCCESS = 0;
inline constexpr int CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0;
inline constexpr int CU_TENSOR_MAP_INTERLEAVE_NONE = 0;
inline constexpr int CU_TENSOR_MAP_SWIZZLE_NONE = 0;
inline constexpr int CU_TENSOR_MAP_SWIZZLE_128B = 3;
inline constexpr int CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3;
inline constexpr int CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0;

struct alignas(128) CUtensorMap {
  const std::uint8_t* data;
  cuuint64_t shape[3];
  cuuint64_t strides[2];
  cuuint32_t box[3];
  bool swizzled;
};

using PFN_cuTensorMapEncodeTiled_v12000 = int (*)(CUtensorMap*, int, cuuint32_t, void*,
                                                  const cuuint64_t*, const cuuint64_t*,
                                                  const cuuint32_t*, const cuuint32_t*, int, int,
                                                  int, int);

using CUcontext = struct CUctx_st*;

inline constexpr int CU_DEV_RESOURCE_TYPE_SM = 1;

struct CUdevResource {
  struct {
    unsigned smCount;
  } sm;
};

using PFN_cuDevicePrimaryCtxGetState_v7000 = int (*)(int, unsigned*, int*);
using PFN_cuCtxGetCurrent_v4000 = int (*)(CUcontext*);
using PFN_cuCtxSetCurrent_v4000 = int (*)(CUcontext);
using PFN_cuCtxGetId_v12000 = int (*)(CUcontext, unsigned long long*);
using PFN_cuCtxGetDevResource_v12040 = int (*)(CUcontext, CUdevResource*, int);

// NOLINTEND(readability-identifier-naming)
