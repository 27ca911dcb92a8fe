// Work stealing. A worker takes *runs* of consecutive units from its own share, and then from each
// other share in turn.
#include "cpu/sharing.h"

#include <array>
#include <atomic>

namespace tilewright::cpu {
namespace {

/// Shorter runs would balance the workers better, but each run restarts the hardware's prefetcher.
constexpr int64_t runs_per_share = 24;

/// For each share, the first unit that no worker has taken. Only the share's owner touches its
/// cursor until near the end, so each cursor gets its own cache line. With very many workers the
/// cursors lie closer together, to bound their size on the stack.
class Cursors {
 public:
  explicit Cursors(const Split& split)
      : spacing_(std::min<int64_t>(max_threads / split.workers, 8)) {
    for (int64_t owner = 0; owner < split.workers; ++owner) {
      of(owner).store(split.share(owner).begin, std::memory_order_relaxed);
    }
  }

  std::atomic_ref<int64_t> of(int64_t owner) {
    return std::atomic_ref(units_[static_cast<std::size_t>(owner * spacing_)]);
  }

 private:
  alignas(64) std::array<int64_t, max_threads> units_;
  int64_t spacing_;
};

}  // namespace

void share_out(const Split& split, int64_t granule, const void* closure,
               void (*body)(const void*, int64_t, Range)) {
  if (split.workers <= 1) {
    return parallel_for(split.workers, [&](int64_t) { body(closure, 0, {0, split.units}); });
  }
  const int64_t run =
      round_up(std::max<int64_t>(split.units / split.workers / runs_per_share, 1), granule);
  Cursors cursors(split);
  parallel_for(split.workers, [&](int64_t worker) {
    for (int64_t turn = 0; turn < split.workers; ++turn) {
      const int64_t owner = (worker + turn) % split.workers;
      const int64_t end = split.share(owner).end;
      const std::atomic_ref next = cursors.of(owner);
      while (next.load(std::memory_order_relaxed) < end) {
        const int64_t first = next.fetch_add(run, std::memory_order_relaxed);
        if (first < end) body(closure, worker, {first, std::min(first + run, end)});
      }
    }
  });
}

}  // namespace tilewright::cpu
