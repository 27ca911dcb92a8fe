// The CPU's side of one operator call: its kernels, workers and temporary memory.
//
// A *streaming* (non-temporal) store bypasses the cache. It is faster for a large output, but slow
// if a cache line gets both streaming and plain stores.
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

/// A temporary array for each worker, indexed by the worker's number.
template <class T>
struct WorkerBuffers {
  T* first;
  int64_t stride;

  T* operator[](int64_t worker) const { return first + (worker * stride); }
};

/// The order in which a kernel writes its output, which decides when streaming stores pay.
enum class Stores : std::uint8_t {
  /// The kernel finishes one row before the next, and writes a row's unaligned ends with plain
  /// stores.
  row_by_row,
  /// The kernel streams only rows that start at a cache line, and needs no plain stores for their
  /// ends.
  whole_lines,
  /// The kernel alternates between the rows of the last two axes, and streams each row from the
  /// start of a cache line.
  rows_in_turn,
};

class Call final : public Staging {
 public:
  /// Calls `body(call)` in the default floating-point mode, and then copies any stand-ins to their
  /// outputs. This is the only way to get a `Call`, so that no driver can forget either step.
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

  /// Whether a kernel should write `out` with streaming stores. `reads` holds the first address of
  /// each input that the kernel reads in step with `out`; null entries are ignored. Passing them
  /// avoids the stall that `Tuning::half_streamed_lines_stall_reads` describes.
  bool should_stream(const MutableTensorView& out, Stores stores,
                     std::initializer_list<const void*> reads = {}) const;

  /// Room for `count` values for each worker. The buffers lie pages apart, or one core's prefetcher
  /// would keep taking the cache lines that the next core writes.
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

/// Asks Linux to back newly allocated memory with huge pages, which makes the first write to it
/// several times faster.
void advise_huge_pages(void* address, int64_t bytes);

}  // namespace tilewright::cpu
