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
  /// Whether vdpbf16ps beats float32 multiply-adds, where the instruction set has it. On Intel's
  /// cores a whole matrix product takes 1.7 times as long with it.
  bool fast_bfloat16_dot;

  /// Whether memory gets faster when AVX-512 kernels prefetch from several pages in turn. It does
  /// by a quarter on Zen 4, and Zen 5 loses a fifth.
  bool prefetches_pages_in_turn;

  /// Whether a read stalls at the page offset of a cache line that has been half streamed. On
  /// Intel's cores a kernel that keeps meeting such lines runs at a tenth of its rate.
  bool half_streamed_lines_stall_reads;
};

Tuning tuning_for(Core core);

/// Only `isa` and `tuning.fast_bfloat16_dot` can change a result's bits.
struct Machine {
  Isa isa{};
  Tuning tuning{};
  int64_t fast_memory = 0;  ///< One core's L2 cache.

  /// Below this much traffic, waking another thread costs more than it saves.
  int64_t bytes_per_worker = int64_t{128} << 10;

  /// Outputs from this size on bypass the cache, where they would not last until their next use.
  int64_t streaming_bytes = int64_t{8} << 20;
};

/// Detected on first use; throws if TILEWRIGHT_ISA names a set that this CPU lacks.
const Machine& machine();

/// What `machine` returns, for kernels that ask too often for a function call. It has been filled
/// in by the time that any kernel runs.
extern constinit Machine detected_machine;

}  // namespace tilewright::cpu
