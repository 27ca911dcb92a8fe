// Runs workers on OpenMP's threads, times them for the `TeamLimit`, and guards against libgomp's
// failures after a fork and when a thread cannot start.
#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>

#include "core/text.h"
#include "cpu/float_mode.h"
#include "cpu/step_timer.h"
#include "tilewright/error.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tilewright {
namespace {

using cpu::max_threads;

std::atomic<int> default_threads = 0;

/// Whether this process came from a fork without an exec. Linux records that in the process's
/// flags, the ninth field of /proc/self/stat.
bool began_as_fork() {
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  constexpr unsigned fork_no_exec = 0x40;
  return (flags & fork_no_exec) != 0;
}

// A forked child runs on one thread, because libgomp would wait for ever on pool threads that did
// not survive the fork. Another library, such as PyTorch, may have started the pool, and the fork
// may have happened before tilewright was loaded.
std::atomic<bool> forked = began_as_fork();
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

void check_threads(const char* what, int threads) {
  if (threads < 0 || threads > max_threads) {
    throw ValueError(text(what, " must be in [0, ", max_threads, "], got ", threads));
  }
}

/// Streaming stores are weakly ordered, so other threads are sure to see them only after a fence.
void finish_streaming_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

/// Returns how many of the `wanted` threads can be started. libgomp ends the process if it cannot
/// start a thread, as when memory is short. So whenever the calling thread wants a larger team than
/// it has had before, we first start the extra threads ourselves, as a trial.
int affordable_team(int wanted) {
  thread_local int team = 1;
  if (wanted <= team) return wanted;
  std::array<pthread_t, max_threads> trial;  // std::thread would allocate, which may fail too.
  pthread_t* next = trial.data();
  const auto idle = [](void*) -> void* { return nullptr; };
  for (; team < wanted && pthread_create(next, nullptr, idle, nullptr) == 0; ++team) ++next;
  std::for_each(trial.data(), next, [](pthread_t thread) { pthread_join(thread, nullptr); });
  return team;
}

}  // namespace

void set_num_threads(int threads) {
  check_threads("set_num_threads: n", threads);
  default_threads = threads;
}

int cpu::thread_count(const Context& context) {
  check_threads("context.threads", context.threads);
  if (forked) return 1;
  if (context.threads > 0) return context.threads;
  const int chosen = default_threads;
  return chosen > 0 ? chosen : std::min(omp_get_max_threads(), max_threads);
}

void cpu::run_workers(int64_t workers, const void* closure, void (*body)(const void*, int64_t)) {
  const auto run = [&](int64_t first, int64_t stride) {
    const DefaultFloatMode mode;
    for (int64_t worker = first; worker < workers; worker += stride) body(closure, worker);
    finish_streaming_stores();
  };
  if (workers <= 1) return run(0, 1);

  // libgomp ends the threads that a smaller team leaves idle, and must start them again for the
  // next large team. So unless cores are busy, we ask for at least the team that the host program
  // uses, and the spare threads return at once. OpenMP may also grant fewer threads than we ask
  // for, for example inside another parallel region, and each thread then runs several workers.
  const int team = affordable_team(
      std::max(static_cast<int>(workers), std::min(omp_get_max_threads(), usable_threads({}))));
  if (team == 1) return run(0, 1);
  StepTimer timer;
#pragma omp parallel num_threads(team)
  timer.time(omp_get_thread_num() == 0, [&] { run(omp_get_thread_num(), omp_get_num_threads()); });
  record_step(timer.finish(team));
}

}  // namespace tilewright
