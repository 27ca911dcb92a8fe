// What the plans and kernels assume about this CPU.
#pragma once

#include "core/arithmetic.h"
#include "cpu/isa.h"

namespace tilewright::cpu {

/// The kinds of core that have a row in the tuning table.
enum class Core : std::uint8_t { amd_to_zen4, amd_from_zen5, intel, other };

/// The kind of core that runs `isa` here. Only an emulated CPU has more than one answer.
Core core_running(Isa isa);

/// Every rule that depends on the kind of core, and not just on its instruction set.
struct Tuning {
  /// Whether vdpbf16ps beats float32 multiply-adds, where the instruction set has it. It does on
  /// AMD's cores, but on Intel's a whole matrix product takes 1.7 times as long with it.
  /// `avx512_bf16` can therefore give different bits on the two.
  bool fast_bfloat16_dot;

  /// Whether AVX-512 kernels read memory faster if they prefetch from several pages in turn (see
  /// simd/prefetch.h). Zen 4 gains a quarter, and Zen 5 loses a fifth.
  bool prefetches_pages_in_turn;

  /// Whether a cache line that streaming stores have only half filled stalls reads at the same
  /// offset in any page. On Intel's cores, a kernel that keeps meeting such lines runs at a tenth
  /// of its usual rate.
  bool half_streamed_lines_stall_reads;
};

Tuning tuning_for(Core core);

/// The detected CPU. Of these fields, only `isa` and `tuning.fast_bfloat16_dot` can change a
/// result's bits.
struct Machine {
  Isa isa{};
  Tuning tuning{};
  int64_t fast_memory = 0;  ///< The bytes in one core's L2 cache.

  /// A job gets one worker for each this many bytes that it moves. With less work, waking a thread
  /// costs more than it saves.
  int64_t bytes_per_worker = int64_t{128} << 10;

  /// Outputs of at least this size use streaming stores, because they would not stay in the cache
  /// until their next use anyway.
  int64_t streaming_bytes = int64_t{8} << 20;
};

/// Detected on first use; throws if TILEWRIGHT_ISA names a set that this CPU lacks.
const Machine& machine();

/// The object that `machine` returns, for kernels that read it too often to afford a function call.
/// It is filled in before any kernel runs.
extern constinit Machine detected_machine;

}  // namespace tilewright::cpu
