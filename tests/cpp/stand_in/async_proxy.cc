// Keeps the history of each unit of shared memory, and holds accesses to async_proxy.h's rules.
#include "async_proxy.h"

#include <algorithm>
#include <unordered_map>

namespace stand_in {
namespace {

struct Unit {
  const Thread* writer = nullptr;  ///< Of the last ordinary store, unless a box has replaced it.
  std::uint32_t fences_before = 0;
  std::uint32_t guard = 0;
  std::uint16_t readers = 0;
  bool awaits_box = false;
};

struct Box {
  Block* block;
  std::vector<BoxUnit> units;
};

std::map<const Block*, std::vector<Unit>> histories;
std::multimap<const MemoryBarrier*, Box> boxes_in_flight;

/// Fences are numbered from 1, in the order in which they ran.
std::uint32_t fences = 0;

struct ThreadHistory {
  std::uint32_t last_fence = 0;
  std::uint32_t last_awaited = 0;
  unsigned waits = 0;
};

std::unordered_map<const Thread*, ThreadHistory> threads;

Unit& unit_at(Block& block, std::uint32_t address) {
  block.at(address, 1);
  std::vector<Unit>& units = histories[&block];
  if (units.empty()) units.resize((block.dynamic.size() / unit_bytes) + 1);
  return units[(address - Block::first_address) / unit_bytes];
}

Unit& unit_to_write(Block& block, std::uint32_t address) {
  Unit& unit = unit_at(block, address);
  if (unit.readers > 0) fault("shared memory is overwritten while a wgmma may still read it");
  if (unit.awaits_box) fault("shared memory is overwritten while a box may still land in it");
  return unit;
}

void require_proxy_fence(const Unit& unit) {
  if (unit.writer == nullptr) return;
  if (std::max(threads[unit.writer].last_fence, threads[current].last_fence) <=
      unit.fences_before) {
    fault("no proxy fence lies between an ordinary store and an asynchronous access to it");
  }
}

/// Returns false if no box counts its bytes on this barrier.
bool land_a_box(MemoryBarrier& barrier) {
  const auto found = boxes_in_flight.find(&barrier);
  if (found == boxes_in_flight.end()) return false;
  const auto& [block, units] = found->second;
  for (const auto& [target, bytes, source] : units) {
    std::uint8_t* to = block->at(target, unit_bytes);
    std::fill(std::copy_n(source, bytes, to), to + unit_bytes, 0);
    unit_at(*block, target).awaits_box = false;
  }
  barrier.update(0, -static_cast<int>(units.size() * unit_bytes));
  boxes_in_flight.erase(found);
  return true;
}

}  // namespace

std::uint8_t* ordinary_store(Block& block, std::uint32_t address, std::uint32_t bytes) {
  unit_to_write(block, address) = {.writer = current, .fences_before = fences};
  return block.at(address, bytes);
}

void fence_async_proxy() { threads[current].last_fence = ++fences; }

void begin_async_read(Block& block, std::uint32_t address) {
  Unit& unit = unit_at(block, address);
  if (unit.awaits_box) fault("a wgmma reads a box that may not have landed");
  require_proxy_fence(unit);
  ++unit.readers;
}

const std::uint8_t* end_async_read(Block& block, std::uint32_t address) {
  --unit_at(block, address).readers;
  return block.at(address, unit_bytes);
}

void start_box(Block& block, std::vector<BoxUnit> units, std::uint32_t barrier) {
  require_proxy_fence(unit_at(block, barrier));
  const std::uint32_t guard = threads[current].last_awaited;
  for (const BoxUnit& part : units) {
    Unit& unit = unit_to_write(block, part.target);
    require_proxy_fence(unit);
    unit = {.guard = guard, .awaits_box = true};
    std::fill_n(block.at(part.target, unit_bytes), unit_bytes, 0xff);
  }
  boxes_in_flight.emplace(&block.memory_barriers.at(barrier), Box{&block, std::move(units)});
}

void wait_for_phase(std::uint32_t barrier, std::uint32_t parity) {
  MemoryBarrier& own = current->block->memory_barriers.at(barrier);
  ThreadHistory& history = threads[current];
  history.last_awaited = barrier;
  ++history.waits;
  while (own.phase == parity) {
    if (own.pending > 0 || !land_a_box(own)) yield();
  }
}

unsigned phases_awaited() { return threads[current].waits; }

std::uint32_t guard_of(Block& block, std::uint32_t address) {
  return unit_at(block, address).guard;
}

void retire_async_proxy() {
  if (!boxes_in_flight.empty()) fault("a block ends while a box may still land in it");
  histories.clear();
  threads.clear();
  fences = 0;
}

}  // namespace stand_in
