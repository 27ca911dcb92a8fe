// A stand-in for a GPU's threads, so that the host compiler can build and run the kernels' own
// source. It checks logic and addresses. It says nothing of speed, or of what nvcc makes of them.
//
// Threads are fibers. A warp runs as far as it can before the next starts, in an order that changes
// from launch to launch, so a missing barrier shows as a wrong result and a wrong one as a
// deadlock.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

namespace stand_in {

struct Index {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

struct Grid {
  Index blocks;
  Index threads;
  unsigned cluster = 1;
  std::size_t shared_bytes = 0;
};

class Barrier {
 public:
  /// Returns what `wait` needs.
  unsigned arrive(unsigned expected);
  void wait(unsigned generation) const;
  unsigned generation() const { return generation_; }

 private:
  unsigned arrived_ = 0;
  unsigned generation_ = 0;
};

struct MemoryBarrier {
  int expected = 0;
  int pending = 0;
  int bytes = 0;
  unsigned phase = 0;

  void update(int arrivals, int more_bytes);
};

/// Its memory starts as 0xFF bytes, and is allocated exactly, so that sanitizers see an overrun.
struct Block {
  static constexpr std::uint32_t first_address = 1024;

  Index index;
  std::vector<std::uint8_t> dynamic;
  std::map<const void*, std::vector<std::uint8_t>> statics;
  std::map<std::uint32_t, MemoryBarrier> memory_barriers;
  std::array<Barrier, 16> barriers;

  /// Ends the program if the access is misaligned or out of bounds.
  std::uint8_t* at(std::uint32_t address, std::uint32_t bytes);
};

using Slots = std::array<std::array<std::uint32_t, 8>, 32>;

struct Warp {
  Barrier barrier;
  std::array<Slots, 2> slots;
};

struct Thread {
  Index index;
  unsigned lane = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  unsigned cluster_generation = 0;
  std::vector<std::function<void()>> copies;
  void* stack_pointer = nullptr;
  bool done = false;
};

extern Thread* current;
extern Grid grid;

void run(const Grid& launched, const std::function<void()>& kernel);

[[noreturn]] void fault(const char* what);
void yield();

Block& peer(unsigned rank);
void arrive_in_cluster();
void wait_in_cluster();

/// Lands now or at `finish_copies`, since a kernel must be right either way.
void start_copy(std::uint32_t target, const void* source, std::uint32_t bytes, std::uint32_t total);
void finish_copies();

/// Waits for the whole warp, and gives each lane the values of all.
template <class T>
class Exchange {
 public:
  explicit Exchange(const T& own)
      : slots_(current->warp->slots[current->warp->barrier.generation() % 2]) {
    static_assert(sizeof(T) <= sizeof slots_[0]);
    std::memcpy(slots_[current->lane].data(), &own, sizeof own);
    Barrier& barrier = current->warp->barrier;
    barrier.wait(barrier.arrive(32));
  }

  T operator[](unsigned lane) const {
    T value;
    std::memcpy(&value, slots_.at(lane).data(), sizeof value);
    return value;
  }

 private:
  Slots& slots_;
};

}  // namespace stand_in
