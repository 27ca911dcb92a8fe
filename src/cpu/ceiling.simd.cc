#include "cpu/ceiling.h"

#include "cpu/simd/simd.h"

namespace tilewright::cpu {
namespace {

using namespace simd;

std::uint8_t read_all(const std::uint8_t* data, int64_t bytes) {
  constexpr int streams = 4;  // a third faster than one
  const int64_t part = round_down(bytes / streams, cache_line);
  U8 parity{};
  for (int64_t at = 0; at < part; at += vector_bytes) {
    U8 step{};
    TILEWRIGHT_UNROLL
    for (int i = 0; i < streams; ++i) step ^= load_vector<U8>(data + (i * part) + at);
    parity ^= step;
  }
  std::uint8_t result = 0;
  for (int lane = 0; lane < vector_bytes; ++lane) result ^= parity[lane];
  for (int64_t at = streams * part; at < bytes; ++at) result ^= data[at];
  return result;
}

constexpr CeilingKernels ceiling_kernels{
    .read = read_all,
    .copy = [](const std::uint8_t* from, std::uint8_t* to,
               int64_t bytes) { copy_row(to, from, bytes, /*streaming=*/true); },
};

}  // namespace
}  // namespace tilewright::cpu

TILEWRIGHT_EXPORT_KERNELS(cpu::ceiling_kernels);
