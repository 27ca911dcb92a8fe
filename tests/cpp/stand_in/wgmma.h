// Hopper's wgmma, as late as the hardware may be. It reads shared memory and writes its sums at the
// wait that covers its group, after all other warps have had their turn. Until then its
// accumulators hold NaN, and writing them, or the memory that it reads, ends the program.
//
// Each group must begin with a fence, after which its registers must not change. The weights'
// registers are read until the wait too, and ptxas does not keep a loop from overwriting them. The
// host has one array for all of an unrolled loop's weights, so it assumes that kernels unroll the
// loops within a stage, and no others. A stage begins with each wait at an mbarrier.
#pragma once

#include <cstdint>
#include <span>

namespace stand_in {

enum class WgmmaType : std::uint8_t { bfloat16, e4m3 };

/// One lane's view of sums = (accumulate ? sums : 0) + a * b, over 32 bytes of K.
struct Wgmma {
  WgmmaType type;
  std::span<float> sums;
  std::span<const std::uint32_t, 4> a;
  std::uint32_t b;  ///< The address of the first token's bytes, in swizzled rows of 128.
  bool accumulate;
};

/// Bits 7 to 9 of an address flip bits 4 to 6.
inline std::uint32_t swizzled(std::uint32_t address) { return address ^ (address >> 3 & 0x70); }

// The whole warp must call each of these.

void fence_wgmmas();
void issue(const Wgmma& wgmma);
void commit_wgmmas();
void wait_for_wgmmas(unsigned pending_groups);

/// Ends the program if an arrival at this mbarrier frees a stage that the warp is still reading.
void require_stage_unused(std::uint32_t barrier);

/// Called when a cluster's threads have ended, by which time its wgmmas must be complete.
void retire_wgmmas();

}  // namespace stand_in
