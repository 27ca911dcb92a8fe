// The kernel's side of an `IndexReport`.
#pragma once

#include "cuda/index_report.h"
#include "cuda/ptx.cuh"

namespace tilewright::cuda {

/// Reports `finding`, after `complete` has filled in its details. Does nothing if an earlier error
/// is still waiting. Only one thread needs to call it.
template <class Complete>
__device__ void report_to_host(IndexReport* report, const IndexReport::Finding& finding,
                               Complete complete) {
  // The compare-and-swap is atomic only among this GPU's threads. We read the state first, so that
  // the swap cannot race with the host's reset.
  volatile int& state = report->state;
  if (state != IndexReport::empty || atomicCAS(&report->state, IndexReport::empty,
                                               IndexReport::being_written) != IndexReport::empty) {
    return;
  }
  report->finding = finding;
  complete(report->finding);
  __threadfence_system();
  state = IndexReport::ready;
}

}  // namespace tilewright::cuda
