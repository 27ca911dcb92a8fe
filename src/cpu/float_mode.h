// The floating-point mode in which every operator computes.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tilewright::cpu {

/// While this object lives, its thread rounds to nearest and keeps subnormals. Each thread has its
/// own mode, and a host program that flushes subnormals changes only the calling thread's. Without
/// this guard, results would depend on which thread computed which rows.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ != standard) set(standard);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (saved_ != standard) set(saved_);
  }

 private:
#ifdef __x86_64__
  static constexpr unsigned standard = 0x1f80;
  static unsigned get() { return _mm_getcsr() & ~0x3fU; }  // The mask drops the exception flags.
  static void set(unsigned mode) { _mm_setcsr(mode); }
  unsigned saved_ = get();
#else
  static constexpr std::uint64_t standard = 0;
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  std::uint64_t saved_ = get();
#endif
};

}  // namespace tilewright::cpu
