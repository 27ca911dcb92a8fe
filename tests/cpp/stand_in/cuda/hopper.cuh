// A stand-in for src/cuda/hopper.cuh, written from the PTX manual. The copy engine and wgmma finish
// at once here, and FP8 sums are as precise as any.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tensor_map.h"
#include "cudaTypedefs.h"

namespace tilewright::cuda {

inline uint32_t load_shared_byte(uint32_t address) { return read_shared<uint8_t>(address); }

template <int count>
void load_shared(uint32_t (&words)[count], uint32_t address) {
  std::memcpy(words, stand_in::current->block->at(address, sizeof words), sizeof words);
}

template <class T>
void store_shared(uint32_t address, T value) {
  write(stand_in::current->block->at(address, sizeof value), value);
}

inline stand_in::MemoryBarrier& own_barrier(uint32_t address) {
  return stand_in::current->block->memory_barriers.at(address);
}

inline void send(int rank, uint32_t address, float4 value, uint32_t barrier) {
  stand_in::Block& block = stand_in::peer(rank);
  write(block.at(address, sizeof value), value);
  block.memory_barriers.at(barrier).update(0, -16);
}

inline void mbarrier_init(uint32_t barrier, int arrivals) {
  stand_in::current->block->at(barrier, 8);
  stand_in::current->block->memory_barriers[barrier] = {arrivals, arrivals};
}

inline void fence_barrier_init() {}
inline void mbarrier_arrive(uint32_t barrier) { own_barrier(barrier).update(1, 0); }

inline void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
  own_barrier(barrier).update(1, bytes);
}

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  const stand_in::MemoryBarrier& own = own_barrier(barrier);
  while (own.phase == parity) stand_in::yield();
}

inline void barrier_sync(int number, int threads) { sync_on_barrier(number, threads); }

inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

inline bool elect_one() { return stand_in::current->lane == 0; }

/// Bits 7 to 9 of an address flip bits 4 to 6.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

inline void load_box(uint32_t target, const TensorMap& opaque, std::array<uint64_t, 3> corner,
                     uint32_t barrier) {
  const auto map = read<CUtensorMap>(&opaque);
  if (target % (map.swizzled ? 1024 : 128) != 0) stand_in::fault("a box is misaligned");
  const uint32_t bytes = map.box[0] * map.box[1] * map.box[2];
  for (uint32_t i = 0; i < bytes; ++i) {
    const uint64_t x = corner[0] + (i % map.box[0]);
    const uint64_t y = corner[1] + (i / map.box[0] % map.box[1]);
    const uint64_t z = corner[2] + (i / map.box[0] / map.box[1]);
    const bool inside = x < map.shape[0] && y < map.shape[1] && z < map.shape[2];
    store_shared<uint8_t>(map.swizzled ? swizzled(target + i) : target + i,
                          inside ? map.data[x + (y * map.strides[0]) + (z * map.strides[1])] : 0);
  }
  own_barrier(barrier).update(0, -static_cast<int>(bytes));
}

inline void prefetch_map(const TensorMap& /*map*/) {}
inline uint64_t l2_policy(bool /*read_once*/) { return 0; }
inline void tma_prefetch_l2(const TensorMap& /*map*/, int /*x*/, int /*y*/, uint64_t /*policy*/) {}

inline void tma_load(uint32_t target, const TensorMap& map, uint32_t x, uint32_t y,
                     uint32_t barrier, uint64_t /*policy*/) {
  load_box(target, map, {x, y, 0}, barrier);
}

inline void tma_load_3d(uint32_t target, const TensorMap& map, uint32_t y, uint32_t z,
                        uint32_t barrier) {
  load_box(target, map, {0, y, z}, barrier);
}

inline void copy_bytes_async(uint32_t target, const void* source, int bytes) {
  stand_in::start_copy(target, source, bytes, 4);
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

inline void wgmma_fence() {}
inline void wgmma_commit() {}

/// No lane goes on to free a stage that another has yet to read.
template <int pending>
void wgmma_wait() {
  __syncwarp();
}

inline uint64_t wgmma_descriptor(uint32_t address) { return address >> 4; }

/// Each warp does its 16 rows. Lane t of a quad holds words t and 4 + t of a row's eight.
template <unsigned per_word, int count>
void wgmma(float (&d)[count], const uint32_t (&a)[4], uint64_t b,
           double (*value)(uint32_t, unsigned)) {
  const stand_in::Exchange all(std::array{a[0], a[1], a[2], a[3]});
  const unsigned lane = stand_in::current->lane;
  double rows[2][8 * per_word];
  for (unsigned k = 0; k < 8 * per_word; ++k) {
    const auto words = all[(lane / 4 * 4) + (k / per_word % 4)];
    for (unsigned r = 0; r < 2; ++r)
      rows[r][k] = value(words[r + (k / per_word / 4 * 2)], k % per_word);
  }
  for (int i = 0; i < count; i += i % 2 == 0 ? 1 : 3) {
    const uint32_t token = (i / 4 * 8) + (lane % 4 * 2) + (i % 2);
    double sums[2] = {d[i], d[i + 2]};
    for (uint32_t unit = 0; unit < 2; ++unit) {
      const auto address = static_cast<uint32_t>(((b + unit) * 16) + (token * 128));
      const auto words = read_shared<std::array<uint32_t, 4>>(swizzled(address));
      for (unsigned k = 0; k < 4 * per_word; ++k) {
        const double activation = value(words[k / per_word], k % per_word);
        for (unsigned r = 0; r < 2; ++r) sums[r] += rows[r][(unit * 4 * per_word) + k] * activation;
      }
    }
    d[i] = truncated(sums[0]);
    d[i + 2] = truncated(sums[1]);
  }
}

template <int count>
void wgmma_bfloat16(float (&d)[count], const uint32_t (&a)[4], uint64_t b) {
  wgmma<2>(d, a, b, bfloat16_in);
}

template <int count>
void wgmma_e4m3(float (&d)[count], const uint32_t (&a)[4], uint64_t b) {
  wgmma<4>(d, a, b, e4m3_in);
}

}  // namespace tilewright::cuda
