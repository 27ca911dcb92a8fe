#pragma once

// For arithmetic that the kernels of every back end share.
#ifdef __CUDACC__
#define TILEWRIGHT_ANYWHERE __host__ __device__ __forceinline__
#else
#define TILEWRIGHT_ANYWHERE __attribute__((always_inline)) inline
#endif
