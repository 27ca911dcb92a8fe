// Uses fewer threads while other programs keep cores busy. A *team* is the threads of one parallel
// step. OpenMP's threads spin while they wait for each other, so one that has lost its core holds
// up a step of microseconds for whole time slices.
#pragma once

#include <chrono>

#include "cpu/parallel.h"

namespace tilewright::cpu {

using Clock = std::chrono::steady_clock;

/// How one parallel step went.
struct StepTimes {
  int team;
  Clock::time_point end;

  /// The time that the slowest thread spent in its workers. Page faults and uneven work end up
  /// here, so they are never taken for a busy core.
  Clock::duration working;

  /// The rest of the step, in which the team only waited for its threads to get a core.
  Clock::duration waiting;
};

/// Decides how large a team may be. It shrinks the team when waiting has cost more than the last
/// thread has saved, and tries a larger one after a pause. It reads no clock, and has no lock.
class TeamLimit {
 public:
  /// A shorter wait is the ordinary cost of waking a thread.
  static constexpr Clock::duration shortest_stall = std::chrono::microseconds(500);

  /// About how long Linux lets a thread keep a core that others want.
  static constexpr Clock::duration time_slice = std::chrono::milliseconds(3);

  /// The limit at this time, which is `max_threads` if there is none.
  int threads(Clock::time_point now);

  void record(const StepTimes& step);

  /// Whether there is no limit, and no stall to remember. Only a stall can end that.
  bool is_calm() const { return limit_ == max_threads && stalls_ == 0; }

 private:
  /// A team shrinks once it has stalled this often, and has lost a time slice for each of those.
  static constexpr int most_stalls = 3;

  /// No stall counts for more, so that one long preemption is soon made up for.
  static constexpr Clock::duration longest_stall = 4 * time_slice;

  /// The first pause outlasts the 100 ms over which Linux meters a container's quota. The last
  /// bounds how long a core that has come free stays unused.
  static constexpr Clock::duration first_pause = std::chrono::milliseconds(125);
  static constexpr Clock::duration last_pause = 8 * first_pause;

  void shrink(int team, Clock::time_point now);
  void move_to(int limit, int stride, Clock::time_point now);

  int limit_ = max_threads;
  int full_team_ = 0;  ///< The team that first stalled. A limit that reaches it is lifted.
  int before_ = 0;     ///< The limit before the last move.
  int stride_ = 0;     ///< The last move. Moves in one direction double, to cross many cores fast.
  Clock::time_point moved_;
  Clock::duration pause_ = first_pause;

  // The stalls that later steps have not yet made up for, and the time that is still owed.
  int stalls_ = 0;
  Clock::duration debt_{};
};

// The two functions below share the process's one `TeamLimit`, and any thread may call them.

/// `thread_count`, or fewer while cores are busy.
int usable_threads(const Context& context);

void record_step(const StepTimes& step);

}  // namespace tilewright::cpu
