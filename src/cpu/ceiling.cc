// Shares the benchmarks' plain read and plain copy among the workers, in whole pages.
#include "cpu/ceiling.h"

#include <atomic>

#include "core/layout.h"
#include "cpu/call.h"

namespace tilewright::cpu {
namespace {

template <class Body>
void for_each_share(const Call& call, int64_t bytes, Body body) {
  constexpr int64_t page = 4096;
  const Split split(ceil_div(bytes, page), call.hardware(bytes).workers);
  for_each_run(split, 1, [&](int64_t, Range pages) {
    body(call.kernels<CeilingKernels>(),
         Range{pages.begin * page, std::min(pages.end * page, bytes)});
  });
}

}  // namespace

std::uint8_t plain_read(const Call& call, const TensorView& view) {
  std::atomic<std::uint8_t> parity = 0;
  for_each_share(call, byte_count(view), [&](const CeilingKernels& kernels, Range share) {
    parity ^= kernels.read(static_cast<const std::uint8_t*>(view.data) + share.begin, share.size());
  });
  return parity;
}

void plain_copy(const Call& call, const void* from, void* to, int64_t bytes) {
  for_each_share(call, bytes, [&](const CeilingKernels& kernels, Range share) {
    kernels.copy(static_cast<const std::uint8_t*>(from) + share.begin,
                 static_cast<std::uint8_t*>(to) + share.begin, share.size());
  });
}

}  // namespace tilewright::cpu
