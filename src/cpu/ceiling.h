// The plainest loops that move memory. Benchmarks hold the operators to their rate.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "tilewright/context.h"

namespace tilewright::cpu {

/// Returns the exclusive or of all the bytes, so that the reads cannot be dropped.
std::uint8_t plain_read(const void* data, int64_t bytes, const Context& context = {});

void plain_copy(const void* from, void* to, int64_t bytes, const Context& context = {});

struct CeilingKernels {
  std::uint8_t (*read)(const std::uint8_t* data, int64_t bytes);
  void (*copy)(const std::uint8_t* from, std::uint8_t* to, int64_t bytes);
};

}  // namespace tilewright::cpu
