// A CPU call's choices: how many workers to wake, when to use streaming stores, and where temporary
// memory comes from.
#include "cpu/call.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/layout.h"
#include "cpu/copy.h"
#include "cpu/team_limit.h"

namespace tilewright::cpu {
namespace {

class HugePageHeap final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    void* address = std::pmr::new_delete_resource()->allocate(bytes, alignment);
    advise_huge_pages(address, static_cast<int64_t>(bytes));
    return address;
  }

  void do_deallocate(void* address, std::size_t bytes, std::size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(address, bytes, alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

std::pmr::memory_resource& resource_of(const Context& context) {
  static HugePageHeap heap;
  return context.scratch != nullptr ? *context.scratch : heap;
}

constexpr int64_t line_bytes = 64;

/// Whether the layout of `out` suits streaming stores, which pay only if few cache lines also get
/// plain stores.
bool rows_suit_streaming(const MutableTensorView& out, Stores stores) {
  const int last = out.rank() - 1;
  const int64_t size = size_of(out.dtype);
  const int64_t length = last >= 0 ? out.shape[last] : 1;
  const int64_t stride = last >= 1 ? out.strides[last - 1] : length;

  // If short rows have gaps that break their alignment, only a few of them could be streamed.
  if (length * size < 1024 && stride * size % 16 != 0 && stride != length) return false;
  switch (stores) {
    case Stores::row_by_row: return true;
    // A multiple of 32 elements fills whole cache lines in every floating-point dtype.
    case Stores::whole_lines: return length % 32 == 0;
    case Stores::rows_in_turn: return length * size >= 2048 && stride * size % line_bytes == 0;
  }
  return false;
}

/// Whether each read would fall at the page offset of a cache line that has just been half
/// streamed, which stalls the read on some cores (see `Tuning`). Arrays that malloc places end to
/// end would stall at every line.
bool trails_stores(const void* read, const void* out) {
  const auto start = reinterpret_cast<std::uintptr_t>(out);
  const auto lead = (start - reinterpret_cast<std::uintptr_t>(read)) % 4096;
  return start % line_bytes != 0 && lead > 0 && lead < 512;
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t huge_page = 2 << 20;
  if (bytes < 2 * huge_page) return;
  const int64_t start = reinterpret_cast<std::intptr_t>(address);
  const int64_t skip = round_up(start, huge_page) - start;
  madvise(advanced(address, skip), static_cast<std::size_t>(round_down(bytes - skip, huge_page)),
          MADV_HUGEPAGE);  // This is only advice, so a failure does no harm.
#endif
}

Call::Call(const Context& context)
    : Staging(resource_of(context)), machine_(machine()), threads_(usable_threads(context)) {}

Hardware Call::hardware(int64_t bytes) const {
  return {std::clamp<int64_t>(bytes / machine_.bytes_per_worker, 1, threads_),
          machine_.fast_memory};
}

bool Call::should_stream(const MutableTensorView& out, Stores stores,
                         std::initializer_list<const void*> reads) const {
  if (byte_count(out) < machine_.streaming_bytes || !rows_suit_streaming(out, stores)) return false;
  const bool may_stall =
      stores == Stores::row_by_row && machine_.tuning.half_streamed_lines_stall_reads;
  return std::ranges::none_of(reads, [&](const void* read) {
    // An output that is updated in place is already in the cache, so streaming gains nothing.
    return read != nullptr && (read == out.data || (may_stall && trails_stores(read, out.data)));
  });
}

void Call::copy(const TensorView& from, const MutableTensorView& to) const {
  copy_strided(from, to, hardware(2 * byte_count(from)).workers);
}

}  // namespace tilewright::cpu
