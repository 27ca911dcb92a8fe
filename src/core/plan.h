// What all plans share. A *plan* is a pure function of a shape and of `Hardware`. It cuts a job
// into *units*, such as rows, and deals them out evenly to *workers*. Each worker walks its *share*
// of the units in *tiles* that fit its *fast memory*. On a CPU, workers are threads and fast memory
// is the L2 cache.
//
// Workers and tiles must never decide how a sum is grouped, so that results do not depend on them.
// For the same reason the build forbids the compiler to contract `a * b + c`, and kernels call
// `fma` where they mean it.
#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"

namespace tilewright {

struct Hardware {
  int64_t workers = 1;
  int64_t fast_memory = 0;  ///< Bytes that each worker has to itself.

  /// Throws unless there is a worker, and room for the smallest tile that `op` can use.
  void require(std::string_view op, int64_t smallest_tile_bytes) const;
};

/// Gives each worker a share of consecutive units, and uses no more workers than there are units.
/// The first `units % workers` shares have one unit more than the rest.
struct Split {
  int64_t units = 0;
  int64_t workers = 0;

  Split() = default;
  Split(int64_t unit_count, int64_t available)
      : units(unit_count), workers(std::min(unit_count, available)) {}

  Range share(int64_t worker) const {
    const int64_t base = units / workers;
    const int64_t extra = units % workers;
    const int64_t begin = (worker * base) + std::min(worker, extra);
    return {begin, begin + base + (worker < extra ? 1 : 0)};
  }
};

/// A plan in words, as `tilewright plan` prints it.
struct PlanSummary {
  std::string op;
  std::string unit;  ///< What is dealt out, such as "row".
  Split split;
  std::string tile;
  int64_t tile_bytes = 0;
  std::vector<std::string> notes = {};
  std::vector<std::string> shares = {};  ///< Describes each worker's initial share.
};

std::ostream& operator<<(std::ostream& stream, const PlanSummary& summary);

}  // namespace tilewright
