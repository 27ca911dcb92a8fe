// The rule by which a team shrinks and grows, on simulated machines and with a simulated clock.
#include "cpu/team_limit.h"

#include <thread>

#include "cpu/call.h"
#include "cpu/step_timer.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

using namespace std::chrono_literals;
using Duration = cpu::Clock::duration;

/// A program that makes one call after another, on all cores if it may.
class Program {
 public:
  explicit Program(int cores) : cores_(cores) {}

  int team() { return std::min(cores_, limit_.threads(now_)); }
  bool is_calm() const { return limit_.is_calm(); }

  void call(Duration working, Duration waiting) {
    const int threads = team();
    now_ += working + waiting;
    if (threads > 1) limit_.record({threads, now_, working, waiting});
  }

  /// Makes short calls for a while. One stalls if it has more threads than there are free cores.
  /// Returns the fraction of the time that the stalls took.
  double run(Duration span, int free_cores) {
    Duration stalled{};
    for (const auto end = now_ + span; now_ < end;) {
      const Duration waiting = team() > free_cores ? 8ms : 0ms;
      call(150us, waiting + 20us);
      stalled += waiting;
    }
    return static_cast<double>(stalled.count()) / static_cast<double>(span.count());
  }

 private:
  int cores_;
  cpu::TeamLimit limit_;
  cpu::Clock::time_point now_{1h};
};

TEST(TeamLimit, FollowsTheFreeCoresDownAndUp) {
  for (const int cores : {2, 3, 16, 64}) {
    for (const int free_cores : {cores - 1, cores / 2, 1}) {
      SCOPED_TRACE(text(free_cores, " of ", cores));
      Program program(cores);
      EXPECT_LT(program.run(1s, free_cores), 0.2);
      program.run(5s, free_cores);
      EXPECT_LT(program.run(10s, free_cores), 0.03);
      EXPECT_EQ(program.team(), free_cores);
      program.run(2500ms, cores);
      EXPECT_EQ(program.team(), cores);
      EXPECT_TRUE(program.is_calm());
    }
  }
}

TEST(TeamLimit, AThreadThatWakesOnACrowdedCoreGetsTimeToMove) {
  Program program(2);
  program.run(5s, 1);
  while (program.team() == 1) program.call(300us, 0ms);
  program.call(150us, 8ms);
  program.call(150us, 8ms);
  EXPECT_EQ(program.team(), 2);
}

TEST(TeamLimit, AThreadWithHalfACoreIsDropped) {
  for (const Duration slice : {4ms, 8ms}) {
    Program program(2);
    for (int turn = 0; turn < 5; ++turn) {
      program.run(slice, 2);
      program.call(150us, slice);
    }
    EXPECT_EQ(program.team(), 1);
  }
}

TEST(StepTimer, SleepingInAWorkerIsWork) {
  cpu::StepTimer timer;
  timer.time(true, [] {});
  timer.time(false, [] { std::this_thread::sleep_for(5ms); });  // It stands for a read from disk.
  std::this_thread::sleep_for(2ms);
  const cpu::StepTimes times = timer.finish(2);
  EXPECT_GE(times.working, 5ms);
  EXPECT_GE(times.waiting, 2ms);
}

TEST(TeamLimit, AnOccasionalPreemptionChangesNothing) {
  for (const int cores : {2, 64}) {
    Program program(cores);
    for (int i = 0; i < 20; ++i) {
      program.call(150us, 200ms);
      program.call(150us, 4ms);
      ASSERT_EQ(program.team(), cores);
      program.run(400ms, cores);
    }
  }
}

TEST(TeamLimit, SlowWakingAndStallsThatALongJobPaysForChangeNothing) {
  Program program(2);
  for (int i = 0; i < 1000; ++i) {
    program.call(10us, 300us);
    program.call(20ms, 4ms);
    ASSERT_EQ(program.team(), 2);
  }
}

TEST(TeamLimit, ACallThatWasPlannedEarlierShrinksItNoFurther) {
  cpu::TeamLimit limit;
  const cpu::Clock::time_point now{1h};
  for (int i = 0; i < 20; ++i) limit.record({16, now, 150us, 8ms});
  EXPECT_EQ(limit.threads(now), 15);
}

TEST(TeamLimit, ATestThatAsksForWorkersGetsThemAll) {
  for (int i = 0; i < 4; ++i) cpu::record_step({2, cpu::Clock::now() + 100ms, 150us, 8ms});
  const int64_t before = std::exchange(test_switches::machine().bytes_per_worker, 1);
  cpu::Call::run({.threads = 7},
                 [](const cpu::Call& call) { EXPECT_EQ(call.hardware(100).workers, 7); });
  test_switches::machine().bytes_per_worker = before;
}

}  // namespace
}  // namespace tilewright::test
