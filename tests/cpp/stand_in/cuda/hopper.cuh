// A stand-in for src/cuda/hopper.cuh, written from the PTX manual. async_proxy.h and wgmma.h give
// the rules that it holds the copy engine and wgmma to.
#pragma once

#include "async_proxy.h"
#include "cuda/ptx.cuh"
#include "cuda/tensor_map.h"
#include "cudaTypedefs.h"
#include "wgmma.h"

namespace tilewright::cuda {

inline uint32_t load_shared_two_bytes(uint32_t address) { return read_shared<uint16_t>(address); }

template <int count>
void load_shared(uint32_t (&words)[count], uint32_t address) {
  std::memcpy(words, stand_in::current->block->at(address, sizeof words), sizeof words);
}

template <class T>
void store_shared(uint32_t address, T value) {
  write(stand_in::ordinary_store(*stand_in::current->block, address, sizeof value), value);
}

inline stand_in::MemoryBarrier& own_barrier(uint32_t address) {
  return stand_in::current->block->memory_barriers.at(address);
}

inline void send(int rank, uint32_t address, float4 value, uint32_t barrier) {
  stand_in::Block& block = stand_in::peer(rank);
  write(stand_in::ordinary_store(block, address, sizeof value), value);
  block.memory_barriers.at(barrier).update(0, -16);
}

inline void mbarrier_init(uint32_t barrier, int arrivals) {
  stand_in::ordinary_store(*stand_in::current->block, barrier, 8);
  stand_in::current->block->memory_barriers[barrier] = {arrivals, arrivals};
}

inline void fence_barrier_init() { stand_in::fence_async_proxy(); }

inline void mbarrier_arrive(uint32_t barrier) {
  stand_in::require_stage_unused(barrier);
  own_barrier(barrier).update(1, 0);
}

inline void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
  own_barrier(barrier).update(1, bytes);
}

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  stand_in::wait_for_phase(barrier, parity);
}

inline void barrier_sync(int number, int threads) { sync_on_barrier(number, threads); }

inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

inline bool elect_one() { return stand_in::current->lane == 0; }

inline void load_box(uint32_t target, const TensorMap& opaque, std::array<uint64_t, 3> corner,
                     uint32_t barrier) {
  const auto map = read<CUtensorMap>(&opaque);
  if (target % (map.swizzled ? 1024 : 128) != 0) stand_in::fault("a box is misaligned");
  std::vector<stand_in::BoxUnit> units;
  for (uint32_t i = 0; i < map.box[0] * map.box[1] * map.box[2]; i += stand_in::unit_bytes) {
    const uint64_t x = corner[0] + (i % map.box[0]);
    const uint64_t y = corner[1] + (i / map.box[0] % map.box[1]);
    const uint64_t z = corner[2] + (i / map.box[0] / map.box[1]);
    stand_in::BoxUnit& unit = units.emplace_back();
    unit.target = map.swizzled ? stand_in::swizzled(target + i) : target + i;
    if (x >= map.shape[0] || y >= map.shape[1] || z >= map.shape[2]) continue;
    unit.bytes = static_cast<uint32_t>(min<uint64_t>(map.shape[0] - x, stand_in::unit_bytes));
    unit.source = map.data + x + (y * map.strides[0]) + (z * map.strides[1]);
  }
  stand_in::start_box(*stand_in::current->block, std::move(units), barrier);
}

inline void prefetch_map(const TensorMap& /*map*/) {}
inline uint64_t l2_policy(bool /*read_once*/) { return 0; }
inline void tma_prefetch_l2(const TensorMap& /*map*/, int /*x*/, int /*y*/, int /*z*/,
                            uint64_t /*policy*/) {}

inline void tma_load(uint32_t target, const TensorMap& map, uint32_t x, uint32_t y, uint32_t z,
                     uint32_t barrier, uint64_t /*policy*/ = 0) {
  load_box(target, map, {x, y, z}, barrier);
}

inline void copy_word_or_zero_async(uint32_t target, const void* source, bool exists) {
  copy_bytes_async(target, source, exists ? 4 : 0);
}

inline void mbarrier_arrive_after_copies(uint32_t barrier) {
  wait_for_copies();
  mbarrier_arrive(barrier);
}

template <int count>
void grow_registers() {}

template <int count>
void shrink_registers() {}

template <uint32_t mask>
uint32_t masked_once(uint32_t value) {
  return value & mask;
}

inline float approximate_reciprocal(float value) {
  const auto flushed = [](float x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; };
  return flushed(1 / flushed(value));
}

inline uint32_t to_e4m3_pair(float low, float high) {
  return encode_pair(formats::e4m3, low, high, /*saturate=*/true);
}

/// Byte 0 to 3 of a word.
inline double e4m3_in(uint32_t word, unsigned byte) {
  static const auto values = [] {
    std::array<double, 256> all{};
    for (uint32_t code = 0; code < all.size(); ++code) all[code] = formats::e4m3.decode(code);
    return all;
  }();
  return values[word >> (8 * byte) & 0xff];
}

inline uint32_t scale_e4m3_pair(uint16_t pair, uint32_t factors) {
  const auto scaled = [&](unsigned i) {
    const double product = e4m3_in(pair, i) * half_to_float(factors >> (16 * i));
    return half_to_float(formats::float16.encode(product));
  };
  return to_e4m3_pair(scaled(0), scaled(1));
}

inline void wgmma_fence() { stand_in::fence_wgmmas(); }
inline void wgmma_commit() { stand_in::commit_wgmmas(); }

template <int pending>
void wgmma_wait() {
  stand_in::wait_for_wgmmas(pending);
}

inline uint64_t wgmma_descriptor(uint32_t address) { return address >> 4; }

template <int count>
void wgmma_bfloat16(float (&d)[count], const uint32_t (&a)[4], uint64_t b, bool accumulate = true) {
  stand_in::issue({stand_in::WgmmaType::bfloat16, d, a, static_cast<uint32_t>(b << 4), accumulate});
}

template <int count>
void wgmma_e4m3(float (&d)[count], const uint32_t (&a)[4], uint64_t b, bool accumulate = true) {
  stand_in::issue({stand_in::WgmmaType::e4m3, d, a, static_cast<uint32_t>(b << 4), accumulate});
}

}  // namespace tilewright::cuda
