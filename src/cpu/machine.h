#pragma once

#include "core/arithmetic.h"
#include "cpu/isa.h"

namespace tilewright::cpu {

/// What the kernels assume about this CPU. Only `isa` and `fast_bfloat16_dot` can change a
/// result's bits.
struct Machine {
  Isa isa;

  /// Whether vdpbf16ps beats float32 multiply-adds. It does on AMD's cores, and not on Intel's.
  bool fast_bfloat16_dot;

  int64_t fast_memory;  ///< One core's L2 cache.

  /// Below this much traffic, waking another thread costs more than it saves.
  int64_t bytes_per_worker = int64_t{128} << 10;

  /// Outputs from this size on bypass the cache, where they would not last until their next use.
  int64_t streaming_bytes = int64_t{8} << 20;
};

/// Detected on first use; throws if TILEWRIGHT_ISA names a set that this CPU lacks.
/// Tests change it, while no operator runs, to reach every path with small tensors.
Machine& machine();

/// Whether memory gets faster when a core with AVX-512 prefetches from several pages in turn. It
/// does by a quarter on Zen 4, and Zen 5 loses a fifth. Kernels ask too often for a function call.
extern const bool prefetches_make_streams;

}  // namespace tilewright::cpu
