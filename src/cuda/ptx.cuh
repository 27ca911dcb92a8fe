// What portable kernels need beyond CUDA's built-in functions. The tests replace this file and
// hopper.cuh to run the kernels on the host, so no other file may hold assembly or `__shared__`.
#pragma once

#include <cuda_runtime.h>

#include "cuda/constants.h"

namespace tilewright::cuda {

template <class Args>
Kernel<Args> kernel_at(void (*kernel)(Args)) {
  return {reinterpret_cast<const void*>(kernel)};
}

template <auto kernel>
auto entry() {
  return kernel_at(kernel);
}

/// A plain load. It has a name so that the tests can refuse a misaligned one, as a GPU does.
template <class T>
__device__ T load_aligned(const T* from) {
  return *from;
}

// These stores take one instruction each, whereas nvcc often splits a plain vector store into
// words.

__device__ inline void store_vector(void* to, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline void store_vector(void* to, uint2 v) {
  asm volatile("st.global.v2.u32 [%0], {%1,%2};" ::"l"(__cvta_generic_to_global(to)), "r"(v.x),
               "r"(v.y)
               : "memory");
}

/// Keeps the compiler from moving a value's definition or uses across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int size>
__device__ void pin(T (&values)[size]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// ---- Shared memory ----

/// The block's one `T`, uninitialised.
template <class T>
__device__ T& block_shared() {
  __shared__ T value;
  return value;
}

/// The address, within shared memory, of the launch's `shared_bytes`. It is a multiple of 1024
/// unless the kernel also uses `block_shared`.
__device__ inline uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(bytes));
}

__device__ inline uint32_t load_shared_byte(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline void store_shared_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

/// Starts copying 16 bytes to shared memory, or zeros if not `exists`.
__device__ inline void copy_vector_async(uint32_t target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0)
               : "memory");
}

/// Copies the first `bytes` (0 to 4) of an aligned word, and fills the rest with zeros.
__device__ inline void copy_bytes_async(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Closes a group of this thread's copies, which may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups of copies but the last `pending`.
template <int pending>
__device__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// Loads four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8,
/// and gets word l % 4 of row l / 4 of each matrix.
__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

/// The same, but lane l gets column l / 4 of each matrix, from rows 2 (l % 4) and 2 (l % 4) + 1.
__device__ inline void load_transposed_matrices(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// ---- Arithmetic ----

/// d[16 x 8] += a[16 x 16] * b[16 x 8], in bfloat16, over a warp.
__device__ inline void mma_bfloat16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// Unlike fmaxf, this returns NaN if either argument is NaN.
__device__ inline float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Both conversions round to nearest even. PTX takes the high half first.

__device__ inline uint32_t to_half_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint32_t to_bfloat16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// The multiplication keeps subnormals.
__device__ inline uint32_t multiply_bfloat16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
#endif
  return product;
}

/// The bits of `ones` where `mask` is set, and of `zeros` elsewhere.
template <uint32_t mask>
__device__ uint32_t select_bits(uint32_t ones, uint32_t zeros) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(ones), "n"(mask), "r"(zeros));
  return bits;
}

/// Picks four of the eight bytes of `high`:`low`. Nibble i of `selector` numbers the source of byte
/// i, from 0 to 7.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

/// From sm_90 on, four values are added by one instruction, so `target` must then be 16-byte
/// aligned.
template <int count>
__device__ void add_atomically(float* target, const float (&values)[count]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (count == 4) {
    atomicAdd(reinterpret_cast<float4*>(target), {values[0], values[1], values[2], values[3]});
  } else
#endif
  {
#pragma unroll
    for (int e = 0; e < count; ++e) atomicAdd(target + e, values[e]);
  }
}

// ---- For kernels that both tiers launch. Before sm_90 they do nothing. ----

/// For a launch that `overlaps`: returns once the previous kernel's writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// The cluster's barrier has two halves, arriving and waiting. This way of arriving orders no
/// memory accesses.
__device__ inline void cluster_arrive_relaxed() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

__device__ inline void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

__device__ inline void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

/// Given an address in this block's shared memory, returns the same place in block `rank` of the
/// cluster.
template <class T>
__device__ T* in_peer(T* own, [[maybe_unused]] unsigned rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(own, rank));
#else
  return own;
#endif
}

}  // namespace tilewright::cuda
