// What all GPU plans share. A plan is a pure function of a shape and a `Gpu`, and holds the
// launches that carry it out.
#pragma once

#include <array>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/constants.h"

namespace tilewright::cuda {

/// A set of kernels, named for the GPUs that can run it.
enum class Tier : std::uint8_t {
  portable,  ///< Compute capability 8.0 and up.
  hopper,    ///< Adds clusters, TMA and wgmma, on 9.0.
};

std::string_view name_of(Tier tier);

struct Gpu {
  std::string name;
  int capability = 0;  ///< 90 for 9.0.
  int64_t memory = 0;
  int64_t multiprocessors = 0;
  int64_t shared_memory = 0;  ///< The most that one block may have.
  Tier tier = Tier::portable;

  /// Entry s: how many clusters of s blocks run at once, if each block fills a multiprocessor.
  std::array<int64_t, max_cluster + 1> clusters{};

  bool can_run(Tier wanted) const {
    return wanted == Tier::hopper ? capability == 90 : capability >= 80;
  }

  /// Also estimates `clusters`, assuming that clusters can fill every multiprocessor.
  void set_multiprocessors(int64_t count);

  /// For planning where there is no GPU.
  static Gpu h100();
};

struct Launch {
  const char* kernel = "";
  int64_t blocks = 0;  ///< With none, nothing is launched.
  int threads = 256;   ///< blockDim.x
  int groups = 1;      ///< blockDim.y
  int64_t shared_bytes = 0;
  int cluster = 1;

  /// Whether the kernel may start before the previous one ends. It must then call
  /// `wait_for_previous_kernel` before it reads that kernel's results.
  bool overlaps = false;
};

/// Enough blocks for `count` threads.
constexpr Launch per_thread(const char* kernel, int64_t count, int threads = 256) {
  return {kernel, ceil_div(count, threads), threads};
}

/// A plan in words.
struct PlanSummary {
  std::string op;
  std::vector<std::string> notes;
  std::vector<Launch> launches;
};

std::ostream& operator<<(std::ostream& stream, const Gpu& gpu);
std::ostream& operator<<(std::ostream& stream, const Launch& launch);

}  // namespace tilewright::cuda
