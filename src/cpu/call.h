// The CPU's side of one operator call: its kernels, workers and temporary memory.
#pragma once

#include <initializer_list>

#include "core/plan.h"
#include "core/staging.h"
#include "cpu/float_mode.h"
#include "cpu/machine.h"
#include "cpu/sharing.h"
#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

template <class T>
struct WorkerBuffers {
  T* first;
  int64_t stride;

  T* operator[](int64_t worker) const { return first + (worker * stride); }
};

/// How a kernel's stores fall on its output, which decides when streaming them pays.
enum class Stores : std::uint8_t {
  /// It finishes one row before the next, and stores a row's ragged ends plainly.
  row_by_row,
  /// It streams only rows that start at a cache line, and has no plain stores for their ends.
  whole_lines,
  /// It takes turns between the rows of the last two axes, and streams from a line's start on.
  rows_in_turn,
};

class Call final : public Staging {
 public:
  /// Calls `body(call)` in the default floating-point mode, and then delivers its outputs. This is
  /// the only way to get a `Call`, so that no driver can forget either.
  template <class Body>
  static void run(const Context& context, const Body& body) {
    Call call(context);
    body(call);
    call.deliver_outputs();
  }

  template <class Kernels>
  const Kernels& kernels() const {
    return kernels_for<Kernels>(machine_.isa);
  }

  /// The workers that are worth waking for a job that moves this many bytes.
  Hardware hardware(int64_t bytes) const;

  /// Whether a kernel should write `out` with streaming stores, which bypass the cache. `reads` are
  /// where it starts to read any inputs that it walks in step with `out`, and may be null.
  bool should_stream(const MutableTensorView& out, Stores stores,
                     std::initializer_list<const void*> reads = {}) const;

  /// Room for `count` values for each worker. They lie pages apart, or one core's prefetcher would
  /// keep taking the lines that the next core writes.
  template <class T>
  WorkerBuffers<T> worker_buffers(int64_t count, int64_t workers) {
    const int64_t stride = workers > 1 ? round_up(count, 64) + (8192 / bytes_of<T>) : count;
    return {scratch().take<T>(stride, workers), stride};
  }

 private:
  explicit Call(const Context& context);

  void copy(const TensorView& from, const MutableTensorView& to) const override;

  DefaultFloatMode float_mode_;
  const Machine& machine_;
  int threads_;
};

/// Asks for huge pages under fresh memory, which makes its first write several times faster.
void advise_huge_pages(void* address, int64_t bytes);

}  // namespace tilewright::cpu
