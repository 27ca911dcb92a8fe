// Runs a kernel's threads as fibers on the host, as threads.h describes.
#include "threads.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <set>
#include <span>

#include "async_proxy.h"
#include "wgmma.h"

// swapcontext makes two system calls a switch, and the tests switch a billion times.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace stand_in {

Thread* current = nullptr;
Grid grid;

namespace {

constexpr std::size_t max_threads = 8 * 1024;
constexpr std::size_t stack_bytes =
    (128 << 10) + 320;  // off the powers of two that share cache sets

std::mt19937 random_order;  // NOLINT(bugprone-random-generator-seed): failures must repeat
std::uint64_t progress = 0;
bool copies_land_late = false;
void* scheduler = nullptr;
const std::function<void()>* running = nullptr;
std::vector<Block> cluster;
Barrier cluster_barrier;
std::set<const Warp*> giving_way;

unsigned block_threads() { return grid.threads.x * grid.threads.y; }

/// It never returns, so it must leave no poison on a stack that is used again.
[[gnu::no_sanitize_address]] void start_thread() {
  (*running)();
  current->done = true;
  ++progress;
  switch_stack(&current->stack_pointer, scheduler);
}

void* fresh_stack(std::size_t number) {
  static auto* const stacks =
      static_cast<char*>(mmap(nullptr, max_threads * stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  auto** top = reinterpret_cast<void**>(stacks + ((number + 1) * stack_bytes));
  top[-2] = reinterpret_cast<void*>(start_thread);
  return top - 8;  // under the six saved registers
}

std::vector<unsigned> in_some_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  const auto kind = random_order() % 3;
  if (kind == 1) std::ranges::reverse(order);
  if (kind == 2) std::ranges::shuffle(order, random_order);
  return order;
}

/// Returns whether any of its threads is still waiting.
bool run_warp(std::span<Thread> lanes, const std::vector<unsigned>& order) {
  bool waiting = true;
  for (std::uint64_t before = progress - 1; waiting && before != progress;) {
    if (giving_way.contains(lanes[0].warp)) break;
    before = progress;
    waiting = false;
    for (const unsigned lane : order) {
      current = &lanes[lane];
      if (!current->done) switch_stack(&scheduler, current->stack_pointer);
      waiting = waiting || !current->done;
    }
  }
  return waiting;
}

}  // namespace

void fault(const char* what) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", what);
  std::abort();
}

void yield() { switch_stack(&current->stack_pointer, scheduler); }

void give_way() {
  ++progress;
  giving_way.insert(current->warp);
  while (giving_way.contains(current->warp)) yield();
}

unsigned Barrier::arrive(unsigned expected) {
  ++progress;
  if (++arrived_ < expected) return generation_;
  arrived_ = 0;
  return generation_++;
}

void Barrier::wait(unsigned generation) const {
  while (generation_ == generation) yield();
}

void MemoryBarrier::update(int arrivals, int more_bytes) {
  ++progress;
  pending -= arrivals;
  bytes += more_bytes;
  if (pending < 0) fault("too many arrivals at an mbarrier");
  if (pending > 0 || bytes != 0) return;
  pending = expected;
  phase ^= 1;
}

std::uint8_t* Block::at(std::uint32_t address, std::uint32_t bytes) {
  if (address % bytes != 0 || address < first_address ||
      address - first_address + bytes > dynamic.size()) {
    fault("a bad address in shared memory");
  }
  return &dynamic[address - first_address];
}

Block& peer(unsigned rank) { return cluster.at(rank); }

void arrive_in_cluster() {
  current->cluster_generation = cluster_barrier.arrive(grid.cluster * block_threads());
}

void wait_in_cluster() { cluster_barrier.wait(current->cluster_generation); }

void start_copy(std::uint32_t target, const void* source, std::uint32_t bytes,
                std::uint32_t total) {
  if (reinterpret_cast<std::uintptr_t>(source) % total != 0) fault("cp.async is misaligned");
  ordinary_store(*current->block, target, total);  // It may land at once, so check it now as well.
  current->copies.emplace_back([=] {
    std::uint8_t* to = ordinary_store(*current->block, target, total);
    std::fill(std::copy_n(static_cast<const std::uint8_t*>(source), bytes, to), to + total, 0);
  });
  if (!copies_land_late) finish_copies();
}

void finish_copies() {
  for (const auto& copy : current->copies) copy();
  current->copies.clear();
}

void run(const Grid& launched, const std::function<void()>& kernel) {
  grid = launched;
  running = &kernel;
  copies_land_late = random_order() % 2 == 0;
  std::vector<Thread> threads(std::size_t{grid.cluster} * block_threads());
  std::vector<Warp> warps(threads.size() / 32);
  const std::vector<unsigned> lane_order = in_some_order(32);
  const std::vector<unsigned> warp_order = in_some_order(static_cast<unsigned>(warps.size()));

  for (const unsigned number : in_some_order(grid.blocks.x / grid.cluster)) {
    cluster.assign(grid.cluster, {});
    for (unsigned rank = 0; rank < grid.cluster; ++rank) {
      cluster[rank].index = {(number * grid.cluster) + rank, 0, 0};
      cluster[rank].dynamic.assign(grid.shared_bytes, 0xff);
    }
    for (unsigned i = 0; i < threads.size(); ++i) {
      Thread& thread = threads[i];
      thread.index = {i % grid.threads.x, i % block_threads() / grid.threads.x, 0};
      thread.lane = i % 32;
      thread.warp = &warps[i / 32];
      thread.block = &cluster[i / block_threads()];
      thread.stack_pointer = fresh_stack(i);
      thread.done = false;
    }
    for (bool waiting = true; waiting;) {
      const std::uint64_t before = progress;
      waiting = false;
      for (const unsigned warp : warp_order) {
        waiting =
            run_warp(std::span(threads).subspan(32 * std::size_t{warp}, 32), lane_order) || waiting;
      }
      if (!waiting || progress != before) continue;
      if (giving_way.empty()) fault("deadlock: a thread waits for one that never comes");
      giving_way.clear();
    }
    retire_wgmmas();
    retire_async_proxy();
  }
}

}  // namespace stand_in
