// The kernels of the plain read and plain copy that measure memory bandwidth.
#include "cpu/ceiling.h"

#include "cpu/simd/simd.h"

namespace tilewright::cpu {
namespace {

using namespace simd;

std::uint8_t read_all(const std::uint8_t* data, int64_t bytes) {
  constexpr int streams = 4;  // Reading four parts at once is a third faster than reading one.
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

void copy_all(const std::uint8_t* from, std::uint8_t* to, int64_t bytes) {
  const Range streamed = streamable_part(to, bytes);
  const int64_t end = streamed.begin + round_down(streamed.size(), cache_line);
  copy_row(to, from, streamed.begin, /*streaming=*/false);
  const ReadAhead ahead;
  for (int64_t line = streamed.begin; line < end; line += cache_line) {
    ahead.line(from, line);
    TILEWRIGHT_UNROLL
    for (int64_t at = line; at < line + cache_line; at += vector_bytes)
      stream(to + at, load_vector<U8>(from + at));
  }
  copy_row(to + end, from + end, bytes - end, /*streaming=*/false);
}

constexpr CeilingKernels ceiling_kernels{.read = read_all, .copy = copy_all};

}  // namespace
}  // namespace tilewright::cpu

TILEWRIGHT_EXPORT_KERNELS(cpu::ceiling_kernels);
