// Measures how much of a parallel step was work, and how much was waiting for a core.
#pragma once

#include <atomic>

#include "cpu/team_limit.h"

namespace tilewright::cpu {

/// The caller makes one just before the step, and each thread of the team calls `time`.
class StepTimer {
 public:
  StepTimer();

  template <class Work>
  void time(bool is_caller, const Work& work) {
    const Clock::time_point start = begin_work(is_caller);
    work();
    end_work(is_caller, start);
  }

  StepTimes finish(int team) const;

 private:
  Clock::time_point begin_work(bool is_caller) const;
  void end_work(bool is_caller, Clock::time_point start);

  Clock::time_point start_;
  int callers_core_;
  alignas(64) std::atomic<Clock::duration> longest_{};  ///< Away from what every thread reads.
};

}  // namespace tilewright::cpu
