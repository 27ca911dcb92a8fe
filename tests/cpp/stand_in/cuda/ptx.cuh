// A stand-in for src/cuda/ptx.cuh, written from the PTX manual.
#pragma once

#include <algorithm>

#include "async_proxy.h"
#include "core/formats.h"
#include "cuda/constants.h"
#include "driver.h"

namespace tilewright::cuda {

/// Every kernel that is compiled registers at start-up, so the tests can tell which never ran.
template <auto kernel, class = decltype(kernel)>
struct Registered;

template <auto kernel, class Args>
struct Registered<kernel, void (*)(Args)> {
  static stand_in::Work bind(const void* args) {
    return [copy = *static_cast<const Args*>(args)] { kernel(copy); };
  }

  static Kernel<Args> add() { return {stand_in::register_kernel(__PRETTY_FUNCTION__, bind)}; }
  static inline const Kernel<Args> handle = add();
};

template <auto kernel>
auto entry() {
  return Registered<kernel>::handle;
}

template <class T>
T load_aligned(const T* from) {
  return *stand_in::if_aligned<const T>(from);
}

inline void store_vector(void* to, uint4 vector) { *stand_in::if_aligned<uint4>(to) = vector; }
inline void store_vector(void* to, uint2 vector) { *stand_in::if_aligned<uint2>(to) = vector; }

template <class T>
void pin(T& /*value*/) {}

template <class T>
T& block_shared() {
  static constexpr char key = 0;
  auto& bytes = stand_in::current->block->statics.try_emplace(&key, sizeof(T), 0xff).first->second;
  return *reinterpret_cast<T*>(bytes.data());
}

inline uint32_t dynamic_shared() { return stand_in::Block::first_address; }

template <class T>
T read_shared(uint32_t address) {
  return read<T>(stand_in::current->block->at(address, sizeof(T)));
}

inline uint32_t load_shared_byte(uint32_t address) { return read_shared<uint8_t>(address); }

inline void store_shared_word(uint32_t address, uint32_t word) {
  write(stand_in::ordinary_store(*stand_in::current->block, address, sizeof word), word);
}

inline void copy_vector_async(uint32_t target, const void* source, bool exists) {
  stand_in::start_copy(target, source, exists ? 16 : 0, 16);
}

inline void copy_bytes_async(uint32_t target, const void* source, int bytes) {
  stand_in::start_copy(target, source, bytes, 4);
}

inline void wait_for_copies() { stand_in::finish_copies(); }

/// Marks the end of a group, among a thread's copies that have yet to land.
struct EndOfGroup {
  void operator()() const {}
};

inline void commit_copies() { stand_in::current->copies.emplace_back(EndOfGroup{}); }

template <int pending>
void wait_for_copy_groups() {
  auto& copies = stand_in::current->copies;
  const auto ends_group = [](const auto& copy) {
    return copy.template target<EndOfGroup>() != nullptr;
  };
  auto next = copies.begin();
  for (auto groups = std::ranges::count_if(copies, ends_group); groups > pending; ++next) {
    (*next)();
    if (ends_group(*next)) --groups;
  }
  copies.erase(copies.begin(), next);
}

inline void load_matrices(uint32_t (&words)[4], uint32_t row_address) {
  const stand_in::Exchange rows(read_shared<std::array<uint32_t, 4>>(row_address));
  const unsigned lane = stand_in::current->lane;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    words[matrix] = rows[(8 * matrix) + (lane / 4)][lane % 4];
  }
}

inline void load_transposed_matrices(uint32_t (&words)[4], uint32_t row_address) {
  const stand_in::Exchange rows(read_shared<std::array<uint16_t, 8>>(row_address));
  const unsigned lane = stand_in::current->lane;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const unsigned row = (8 * matrix) + (lane % 4 * 2);
    words[matrix] = rows[row][lane / 4] | (uint32_t{rows[row + 1][lane / 4]} << 16);
  }
}

/// Half 0 or 1 of a word.
inline double bfloat16_in(uint32_t word, unsigned half) {
  return __uint_as_float(word >> (16 * half) << 16);
}

/// Tensor cores truncate their sums.
inline float truncated(double sum) {
  const auto rounded = static_cast<float>(sum);
  return isfinite(rounded) && std::abs(rounded) > std::abs(sum) ? std::nextafter(rounded, 0.0F)
                                                                : rounded;
}

inline void mma_bfloat16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const stand_in::Exchange all(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const unsigned lane = stand_in::current->lane;
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned column = (lane % 4 * 2) + (i % 2);
    double sum = d[i];
    for (unsigned t = 0; t < 4; ++t) {
      const auto left = all[(lane / 4 * 4) + t];
      const auto right = all[(4 * column) + t];
      for (unsigned j = 0; j < 4; ++j) {  // k is 2 t + j % 2 + j / 2 * 8
        sum += bfloat16_in(left[(i / 2) + (j / 2 * 2)], j % 2) *
               bfloat16_in(right[4 + (j / 2)], j % 2);
      }
    }
    d[i] = truncated(sum);
  }
}

inline float half_to_float(uint16_t bits) {
  return static_cast<float>(formats::float16.decode(bits));
}

inline float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : max(a, b); }

inline uint32_t encode_pair(const FloatFormat& format, double low, double high,
                            bool saturate = false) {
  return format.encode(low, saturate) | (format.encode(high, saturate) << format.bits());
}

inline uint32_t to_half_pair(float low, float high) {
  return encode_pair(formats::float16, low, high);
}

inline uint32_t to_bfloat16_pair(float low, float high) {
  const auto round = [](float value) {  // `encode_pair` is too slow for every weight
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | (round(high) << 16);
}

inline uint32_t multiply_bfloat16_pairs(uint32_t a, uint32_t b) {
  return to_bfloat16_pair(static_cast<float>(bfloat16_in(a, 0) * bfloat16_in(b, 0)),
                          static_cast<float>(bfloat16_in(a, 1) * bfloat16_in(b, 1)));
}

template <uint32_t mask>
uint32_t select_bits(uint32_t ones, uint32_t zeros) {
  return (ones & mask) | (zeros & ~mask);
}

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  if ((selector & 0x8888) != 0) stand_in::fault("prmt would replicate a sign");
  const uint64_t bytes = low | (uint64_t{high} << 32);
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= (bytes >> (8 * (selector >> (4 * i) & 7)) & 0xff) << (8 * i);
  return result;
}

template <int count>
void add_atomically(float* target, const float (&values)[count]) {
  if (!is_aligned(target, 4 * count)) stand_in::fault("an atomic is misaligned");
  for (int e = 0; e < count; ++e) atomicAdd(target + e, values[e]);
}

inline void wait_for_previous_kernel() {}
inline void allow_next_kernel() {}
inline void cluster_arrive_relaxed() { stand_in::arrive_in_cluster(); }
inline void cluster_arrive() { stand_in::arrive_in_cluster(); }
inline void cluster_wait() { stand_in::wait_in_cluster(); }

template <class T>
T* in_peer(T* own, unsigned rank) {
  for (const auto& [key, bytes] : stand_in::current->block->statics) {
    const auto offset =
        reinterpret_cast<uintptr_t>(own) - reinterpret_cast<uintptr_t>(bytes.data());
    if (offset >= bytes.size()) continue;
    auto& theirs = stand_in::peer(rank).statics.try_emplace(key, bytes.size(), 0xff).first->second;
    return reinterpret_cast<T*>(&theirs[offset]);
  }
  stand_in::fault("that address is not in shared memory");
}

}  // namespace tilewright::cuda
