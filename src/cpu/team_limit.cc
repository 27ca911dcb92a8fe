// The rule by which a team shrinks and grows, and the process's one instance of it.
#include "cpu/team_limit.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cpu/machine.h"

namespace tilewright::cpu {

int TeamLimit::threads(Clock::time_point now) {
  if (limit_ < max_threads && now - moved_ >= (stride_ > 0 ? first_pause : pause_)) {
    const int stride = std::max(2 * stride_, 1);
    move_to(limit_ + stride < full_team_ ? limit_ + stride : max_threads, stride, now);
  }
  return limit_;
}

void TeamLimit::record(const StepTimes& step) {
  if (step.team > limit_) return;  // Its call was planned before the limit fell.

  // Without its last thread, the team would have worked for up to 1 / (team - 1) longer. Half of
  // that counts, so that a thread with half a core, which only breaks even, is dropped. The cap
  // keeps a large team from shrinking for the odd stall that every machine has.
  const Clock::duration saved = step.working / std::min(2 * (step.team - 1), 16);
  const Clock::duration lost = step.waiting < shortest_stall ? Clock::duration{} : step.waiting;
  debt_ = std::max(debt_ + std::min(lost - saved, longest_stall), Clock::duration{});
  if (lost > saved) ++stalls_;
  if (debt_ == Clock::duration{}) stalls_ = 0;
  if (stalls_ >= most_stalls && debt_ >= most_stalls * time_slice) shrink(step.team, step.end);
}

void TeamLimit::shrink(int team, Clock::time_point now) {
  const bool moved_lately = now - moved_ < last_pause;
  if (moved_lately && stride_ > 0) {  // The larger team has failed its trial.
    pause_ = std::min(2 * pause_, last_pause);
    return move_to(std::min(before_, team - 1), 0, now);
  }
  if (limit_ == max_threads) full_team_ = team;
  pause_ = first_pause;
  const int fewer = std::clamp(moved_lately ? -2 * stride_ : 1, 1, team / 2);
  move_to(team - fewer, -fewer, now);
}

void TeamLimit::move_to(int limit, int stride, Clock::time_point now) {
  before_ = limit_;
  limit_ = limit;
  stride_ = stride;
  moved_ = now;
  // One more stall shows that a smaller team is still too large. A larger one starts afresh,
  // because a thread may wake on a crowded core, and Linux needs a few time slices to move it.
  stalls_ = stride > 0 ? 0 : most_stalls - 1;
  debt_ = stalls_ * time_slice;
}

namespace {

/// A `TeamLimit` for many calling threads. None ever waits for the lock, whose holder may be the
/// very thread that has lost its core. One that misses it goes by the last answer.
class SharedLimit {
 public:
  int threads() {
    if (threads_.load(std::memory_order_relaxed) < max_threads) update([] {});
    return threads_.load(std::memory_order_relaxed);
  }

  void record(const StepTimes& step) {
    if (step.waiting >= TeamLimit::shortest_stall || !is_calm_.load(std::memory_order_relaxed)) {
      update([&] { limit_.record(step); });
    }
  }

 private:
  template <class Change>
  void update(const Change& change) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    change();
    threads_.store(limit_.threads(Clock::now()), std::memory_order_relaxed);
    is_calm_.store(limit_.is_calm(), std::memory_order_relaxed);
  }

  std::mutex mutex_;
  TeamLimit limit_;

  // On a quiet machine, these two are all that a call reads.
  std::atomic<int> threads_ = max_threads;
  std::atomic<bool> is_calm_ = true;
};

constinit SharedLimit shared_limit;

}  // namespace

int usable_threads(const Context& context) {
  const int wanted = thread_count(context);
  // A test that asks for a worker for each byte must get all its threads, whatever they cost.
  if (wanted == 1 || machine().bytes_per_worker == 1) return wanted;
  return std::min(wanted, shared_limit.threads());
}

void record_step(const StepTimes& step) { shared_limit.record(step); }

}  // namespace tilewright::cpu
