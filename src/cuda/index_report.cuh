#pragma once

#include "cuda/index_report.h"
#include "cuda/ptx.cuh"

namespace tilewright::cuda {

/// Unless an earlier error is still waiting, reports `finding` as `complete` leaves it. For one
/// thread.
template <class Complete>
__device__ void report_to_host(IndexReport* report, const IndexReport::Finding& finding,
                               Complete complete) {
  // The atomic is one among this GPU's threads only, and must not race with the host's reset.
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
