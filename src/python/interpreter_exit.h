// Lets the interpreter exit while daemon threads are calling the extension.
//
// Before Python 3.14, a thread that asks for the GIL during finalisation is ended by unwinding its
// stack, which aborts the process if C++ frames are on it. So the exiting thread first waits for
// the calls in progress, and every other thread then stops for good at the edge of a call.
#pragma once

namespace tilewright::python {

/// Call it once, when the module loads.
void wait_for_calls_at_exit();

/// Spans a call that may release the GIL or run Python code. Both ends need the GIL.
class CallInProgress {
 public:
  CallInProgress();
  CallInProgress(const CallInProgress&) = delete;
  CallInProgress& operator=(const CallInProgress&) = delete;
  ~CallInProgress();
};

}  // namespace tilewright::python
