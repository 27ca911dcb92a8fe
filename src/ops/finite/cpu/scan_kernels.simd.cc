// The CPU kernel of non_finite_check, which looks for an exponent whose bits are all ones.
#include "ops/finite/cpu/scan_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/finite/cpu/list_ahead.h"

namespace tilewright::finite::on_cpu {
namespace {

using namespace simd;

/// A mask of the exponent fields of all the elements in a 64-bit word.
constexpr std::uint64_t exponent_bits(DType dtype) {
  switch (dtype) {
    case DType::float16: return 0x7c00'7c00'7c00'7c00;
    case DType::bfloat16: return 0x7f80'7f80'7f80'7f80;
    case DType::float32: return 0x7f80'0000'7f80'0000;
    default: return 0x7ff0'0000'0000'0000;
  }
}

// Adding one to an exponent carries into the sign bit exactly when the exponent is all ones. That
// works on packed words, so one loop serves every dtype.
bool any_non_finite(DType dtype, const void* data, int64_t bytes, const void* next) {
  const std::uint64_t exponents = exponent_bits(dtype);
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const auto carries = [&](U8 words) { return (as<U64>(words) & exponents) + ones; };
  const auto* first = static_cast<const std::byte*>(data);

  U64 seen{};
  const auto scan_line = [&](int64_t at) {
    TILEWRIGHT_UNROLL
    for (int64_t offset = 0; offset < cache_line; offset += vector_bytes) {
      seen |= carries(load_vector<U8>(first + at + offset));
    }
  };

  // One stream of reads does not keep memory busy, so a long tensor is read as four.
  constexpr int streams = 4;
  const int64_t part = bytes >= streams * page_bytes ? round_down(bytes / streams, cache_line) : 0;
  for (int64_t at = 0; at < part; at += cache_line) {
    TILEWRIGHT_UNROLL
    for (int stream = 0; stream < streams; ++stream) scan_line((stream * part) + at);
  }

  const ListAhead ahead(data, bytes, next);
  int64_t at = streams * part;
  for (; at + cache_line <= bytes; at += cache_line) {
    ahead.line(at);
    scan_line(at);
  }
  ahead.line(at);
  for (; at + vector_bytes <= bytes; at += vector_bytes)
    seen |= carries(load_vector<U8>(first + at));
  if (at < bytes) seen |= carries(load_first(first + at, bytes - at));

  std::uint64_t all = 0;
  for (int lane = 0; lane < lanes / 2; ++lane) all |= seen[lane];
  return (all & (exponents + ones)) != 0;
}

constexpr Kernels kernels{.any_non_finite = any_non_finite};

}  // namespace
}  // namespace tilewright::finite::on_cpu

TILEWRIGHT_EXPORT_KERNELS(finite::on_cpu::kernels);
