// TILEWRIGHT_ANYWHERE marks an inline function that both CPU and GPU kernels may call.
#pragma once

#ifdef __CUDACC__
#define TILEWRIGHT_ANYWHERE __host__ __device__ __forceinline__
#else
#define TILEWRIGHT_ANYWHERE __attribute__((always_inline)) inline
#endif
