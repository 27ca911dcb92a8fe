// Times each thread's work by the wall clock, which is nearly free, and asks Linux about the thread
// only where that time may hide a stall.
#include "cpu/step_timer.h"

#include <sched.h>
#include <sys/resource.h>

#include <ctime>

namespace tilewright::cpu {
namespace {

/// A span this short cannot be mistaken for a stall.
constexpr Clock::duration negligible = TeamLimit::shortest_stall / 2;

/// What Linux has counted for a thread. Reading it takes two system calls.
struct Usage {
  Clock::time_point when;
  Clock::duration on_core;
  int64_t sleeps;
  int64_t preemptions;

  static Usage of_this_thread(Clock::time_point now) {
    timespec time{};
    rusage counts{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    getrusage(RUSAGE_THREAD, &counts);
    return {now, std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec),
            counts.ru_nvcsw, counts.ru_nivcsw};
  }
};

/// The thread's usage shortly before its current work. Steps that follow closely share one reading.
constinit thread_local Usage usage_before{};

/// How long this thread has worked since `start`. That leaves out a preemption of short work. Work
/// that outlasts a time slice must take turns on a busy machine, with any number of threads.
Clock::duration working_time(Clock::time_point start) {
  const Clock::time_point now = Clock::now();
  if (now - start < TeamLimit::shortest_stall) return now - start;
  const Usage after = Usage::of_this_thread(now);
  const Clock::duration on_core = after.on_core - usage_before.on_core;
  const bool was_held_up = after.preemptions > usage_before.preemptions &&
                           after.sleeps == usage_before.sleeps &&  // It sleeps to read a disk.
                           on_core < TeamLimit::time_slice;
  return was_held_up ? on_core : now - start;
}

/// Moves this thread to another of the cores that it may use, and leaves it free to return.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

StepTimer::StepTimer() : start_(Clock::now()), callers_core_(sched_getcpu()) {}

Clock::time_point StepTimer::begin_work(bool is_caller) const {
  Clock::time_point now = Clock::now();
  // With no core idle, Linux may wake a thread on the caller's, and leave it there for many time
  // slices. Every trial of a larger team would then fail, however little the other cores do.
  if (!is_caller && now - start_ >= TeamLimit::shortest_stall && sched_getcpu() == callers_core_) {
    leave_core(callers_core_);
    now = Clock::now();
  }
  if (now - usage_before.when > negligible) usage_before = Usage::of_this_thread(now);
  return now;
}

void StepTimer::end_work(bool is_caller, Clock::time_point start) {
  const Clock::duration worked = working_time(start);
  if (!is_caller && worked < negligible) return;  // This spares short steps a shared cache line.
  Clock::duration longest = longest_.load(std::memory_order_relaxed);
  while (worked > longest && !longest_.compare_exchange_weak(longest, worked)) {
  }
}

StepTimes StepTimer::finish(int team) const {
  const Clock::time_point end = Clock::now();
  const Clock::duration working = longest_;
  return {team, end, working, end - start_ - working};
}

}  // namespace tilewright::cpu
