// Thin wrappers over the PTX of sm_90a. Shared memory goes by 32-bit addresses.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tensor_map.h"

namespace tilewright::cuda {

// ---- Shared memory ----

__device__ inline uint32_t load_shared_two_bytes(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline void load_shared(uint32_t (&v)[2], uint32_t address) {
  asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];"
               : "=r"(v[0]), "=r"(v[1])
               : "r"(address)
               : "memory");
}

__device__ inline void load_shared(uint32_t (&v)[4], uint32_t address) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address)
               : "memory");
}

__device__ inline void store_shared(uint32_t address, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

__device__ inline void store_shared(uint32_t address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

/// Writes to block `rank` of this cluster, and counts the bytes on that block's barrier.
__device__ inline void send(int rank, uint32_t address, float4 v, uint32_t barrier) {
  asm volatile(
      "{ .reg .u32 target, barrier;\n"
      "  mapa.shared::cluster.u32 target, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      "    [target], {%3,%4,%5,%6}, [barrier]; }" ::"r"(rank),
      "r"(address), "r"(barrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

// ---- Barriers ----

__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Makes initialised barriers visible to the copy engine and to the rest of the cluster.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline bool mbarrier_try_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done != 0;
}

/// Waits for the barrier's phase, but ends the kernel after about a minute, so that a bug cannot
/// hang the GPU. It uses `brkpt` because `trap` makes ptxas ignore setmaxnreg and spill registers.
__device__ inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  if (mbarrier_try_wait(barrier, parity)) return;
  const long long deadline = clock64() + (1LL << 37);
  while (!mbarrier_try_wait(barrier, parity)) {
    asm volatile("{ .reg .pred p; setp.gt.s64 p, %0, %1; @p brkpt; }" ::"l"(clock64()),
                 "l"(deadline));
  }
}

/// A barrier among some of the block's threads. `__syncthreads` uses number 0.
__device__ inline void barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// Waits for all the cluster's threads. The arrival is relaxed, since release order would cost a
/// device-wide fence.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// True for one lane of a converged warp. The assembler then knows that what follows is uniform.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// ---- Asynchronous copies ----

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// The cache policy for a load. Data that is read once should leave the L2 cache first.
__device__ inline uint64_t l2_policy(bool read_once) {
  uint64_t first;
  uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

__device__ inline void tma_load(uint32_t target, const TensorMap& map, int x, int y, int z,
                                uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ inline void tma_load(uint32_t target, const TensorMap& map, int x, int y, int z,
                                uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4}], [%5];" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

__device__ inline void tma_prefetch_l2(const TensorMap& map, int x, int y, int z, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1,%2,%3}], %4;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "l"(policy)
      : "memory");
}

__device__ inline void copy_word_or_zero_async(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
      "  cp.async.ca.shared.global.L2::128B [%0], [%1], 4, p; }" ::"r"(target),
      "l"(source), "r"(uint32_t{exists})
      : "memory");
}

/// Makes one of the barrier's expected arrivals, once this thread's asynchronous copies are
/// complete.
__device__ inline void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- Registers ----

template <int count>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

/// Returns `value & mask`. The assembly makes the compiler compute it once, rather than for each
/// use.
template <uint32_t mask>
__device__ uint32_t masked_once(uint32_t value) {
  uint32_t bits;
  asm("and.b32 %0, %1, %2;" : "=r"(bits) : "r"(value), "n"(mask));
  return bits;
}

// ---- Arithmetic ----

/// Returns 1 / value to within a last place, with subnormals flushed to zero. Unlike a division, it
/// has no branch.
__device__ inline float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

/// Rounds to nearest even, and saturates.
__device__ inline uint32_t to_e4m3_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Multiplies two e4m3 values by two float16 factors. The products are rounded to float16, and then
/// to e4m3.
__device__ inline uint32_t scale_e4m3_pair(uint16_t pair, uint32_t factors) {
  asm("{ .reg .b32 halves; cvt.rn.f16x2.e4m3x2 halves, %0; mul.rn.f16x2 halves, halves, %1;"
      "  cvt.rn.satfinite.e4m3x2.f16x2 %0, halves; }"
      : "+h"(pair)
      : "r"(factors));
  return pair;
}

// ---- wgmma: d[64 x tokens] += a (registers) * b (shared memory), over 32 bytes of K ----

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Describes a K-major operand with swizzled rows of 128 bytes. Adding n moves it by 16 n bytes.
__device__ inline uint64_t wgmma_descriptor(uint32_t address) {
  constexpr uint64_t swizzle_128 = 1ULL << 62;
  constexpr uint64_t eight_row_stride = (1024ULL >> 4) << 32;
  uint64_t descriptor = swizzle_128 | eight_row_stride | (address >> 4 & 0x3FFF);
  // Hiding the value from the compiler makes each later offset cost one 64-bit addition.
  asm("" : "+l"(descriptor));
  return descriptor;
}

// clang-format off
#define TILEWRIGHT_NAMES_4 "%0,%1,%2,%3"
#define TILEWRIGHT_NAMES_8 TILEWRIGHT_NAMES_4 ",%4,%5,%6,%7"
#define TILEWRIGHT_NAMES_16 TILEWRIGHT_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TILEWRIGHT_NAMES_24 TILEWRIGHT_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TILEWRIGHT_NAMES_32 TILEWRIGHT_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TILEWRIGHT_NAMES_48 TILEWRIGHT_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TILEWRIGHT_NAMES_64 TILEWRIGHT_NAMES_48 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TILEWRIGHT_NAMES_96 TILEWRIGHT_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TILEWRIGHT_NAMES_128 TILEWRIGHT_NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define TILEWRIGHT_BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TILEWRIGHT_BIND_8(i) TILEWRIGHT_BIND_4(i), TILEWRIGHT_BIND_4(i + 4)
#define TILEWRIGHT_BIND_16(i) TILEWRIGHT_BIND_8(i), TILEWRIGHT_BIND_8(i + 8)
#define TILEWRIGHT_BIND_24(i) TILEWRIGHT_BIND_16(i), TILEWRIGHT_BIND_8(i + 16)
#define TILEWRIGHT_BIND_32(i) TILEWRIGHT_BIND_16(i), TILEWRIGHT_BIND_16(i + 16)
#define TILEWRIGHT_BIND_48(i) TILEWRIGHT_BIND_32(i), TILEWRIGHT_BIND_16(i + 32)
#define TILEWRIGHT_BIND_64(i) TILEWRIGHT_BIND_32(i), TILEWRIGHT_BIND_32(i + 32)
#define TILEWRIGHT_BIND_96(i) TILEWRIGHT_BIND_64(i), TILEWRIGHT_BIND_32(i + 64)
#define TILEWRIGHT_BIND_128(i) TILEWRIGHT_BIND_64(i), TILEWRIGHT_BIND_64(i + 64)

#define TILEWRIGHT_WGMMA(shape, count, operands)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned." shape                                             \
               " {" TILEWRIGHT_NAMES_##count "}, " operands ";"                                  \
               : TILEWRIGHT_BIND_##count(0)                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// The overload is chosen by the number of accumulators, which is half that of the tokens. Without
// `accumulate`, which should be known at compile time, the product replaces `d`.
#define TILEWRIGHT_WGMMAS(tokens, count, inputs)                                                 \
  __device__ inline void wgmma_bfloat16(float (&d)[count], const uint32_t (&a)[4], uint64_t b) { \
    TILEWRIGHT_WGMMA("m64n" #tokens "k16.f32.bf16.bf16", count, inputs ", 1, 1, 1, 0");          \
  }                                                                                              \
  __device__ inline void wgmma_e4m3(float (&d)[count], const uint32_t (&a)[4], uint64_t b,       \
                                    bool accumulate = true) {                                    \
    if (accumulate) {                                                                            \
      TILEWRIGHT_WGMMA("m64n" #tokens "k32.f32.e4m3.e4m3", count, inputs ", 1, 1, 1");           \
    } else {                                                                                     \
      TILEWRIGHT_WGMMA("m64n" #tokens "k32.f32.e4m3.e4m3", count, inputs ", 0, 1, 1");           \
    }                                                                                            \
  }

TILEWRIGHT_WGMMAS(8, 4, "{%4,%5,%6,%7}, %8")
TILEWRIGHT_WGMMAS(16, 8, "{%8,%9,%10,%11}, %12")
TILEWRIGHT_WGMMAS(32, 16, "{%16,%17,%18,%19}, %20")
TILEWRIGHT_WGMMAS(48, 24, "{%24,%25,%26,%27}, %28")
TILEWRIGHT_WGMMAS(64, 32, "{%32,%33,%34,%35}, %36")
TILEWRIGHT_WGMMAS(96, 48, "{%48,%49,%50,%51}, %52")
TILEWRIGHT_WGMMAS(128, 64, "{%64,%65,%66,%67}, %68")
TILEWRIGHT_WGMMAS(192, 96, "{%96,%97,%98,%99}, %100")
TILEWRIGHT_WGMMAS(256, 128, "{%128,%129,%130,%131}, %132")
// clang-format on

}  // namespace tilewright::cuda
