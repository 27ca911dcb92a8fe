// Counts the calls in progress, so that the interpreter's exit can wait for them.
#include "python/interpreter_exit.h"

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace tilewright::python {
namespace {

namespace nb = nanobind;

// The GIL guards these.
bool exit_has_begun = false;
bool calls_are_closed = false;
int all_calls = 0;

thread_local int own_calls = 0;  // Python code inside a call can make another.
thread_local bool is_exiting_thread = false;

void stop_if_closed() {
  if (!calls_are_closed || is_exiting_thread || own_calls > 0) return;
  PyEval_SaveThread();
  while (true) pause();
}

void close_calls(void* /*payload*/) noexcept {
  if (!exit_has_begun) return;  // the handlers were only cleared, as in a worker process
  is_exiting_thread = true;
  calls_are_closed = true;
  while (all_calls > own_calls) {
    if (PyErr_CheckSignals() != 0) return PyErr_Clear();  // Ctrl-C ends the wait
    const nb::gil_scoped_release release;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

void wait_for_calls_at_exit() {
  // Any exit handler may still wait for a daemon thread's work. Python drops the handlers'
  // arguments after the last has run and before finalisation, so a destructor closes the calls.
  const auto note_exit = [](nb::handle /*closer*/) { exit_has_begun = true; };
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(note_exit),
                                                  nb::capsule(&all_calls, close_calls));
  // Only the forking thread lives on in a child.
  pthread_atfork(nullptr, nullptr, [] { all_calls = own_calls; });
}

CallInProgress::CallInProgress() {
  stop_if_closed();
  ++all_calls;
  ++own_calls;
}

CallInProgress::~CallInProgress() {
  --all_calls;
  --own_calls;
  stop_if_closed();
}

}  // namespace tilewright::python
