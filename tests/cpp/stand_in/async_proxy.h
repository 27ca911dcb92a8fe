// Shared memory as Hopper's asynchronous proxy, the copy engine and wgmma, sees it. The program
// ends at any access that would race with them on a GPU, even if the result here would be right.
#pragma once

#include "threads.h"

namespace stand_in {

/// Shared memory is watched in units of this many bytes.
inline constexpr std::uint32_t unit_bytes = 16;

/// Returns where to put an ordinary store, which the proxy sees only after `fence_async_proxy`.
std::uint8_t* ordinary_store(Block& block, std::uint32_t address, std::uint32_t bytes);

/// Shows this thread's stores to the proxy, and all earlier stores to the work that it issues next.
void fence_async_proxy();

/// Between these two, nothing may write the unit. The second returns its bytes.
void begin_async_read(Block& block, std::uint32_t address);
const std::uint8_t* end_async_read(Block& block, std::uint32_t address);

/// One unit of a box: `bytes` bytes from `source`, and then zeros.
struct BoxUnit {
  std::uint32_t target;
  std::uint32_t bytes;
  const std::uint8_t* source;
};

/// Poisons the targets. The box lands only when `wait_for_phase` can go on in no other way.
void start_box(Block& block, std::vector<BoxUnit> units, std::uint32_t barrier);

void wait_for_phase(std::uint32_t barrier, std::uint32_t parity);

/// How many times this thread has called `wait_for_phase`.
unsigned phases_awaited();

/// The mbarrier that the loader last waited at before it started this unit's box, or 0. An arrival
/// there lets the loader write the unit again.
std::uint32_t guard_of(Block& block, std::uint32_t address);

/// Yields until every other warp is waiting too, so that they do all that they are allowed to. The
/// scheduler, in threads.cc, defines it.
void give_way();

/// Called when a cluster's threads have ended, by which time its boxes must have landed.
void retire_async_proxy();

}  // namespace stand_in
