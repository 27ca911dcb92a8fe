// The plainest loops that read and copy memory. Their rate is the *ceiling* with which benchmarks
// compare the operators.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

class Call;

/// Reads `view`, which is dense. Returns the exclusive or of all its bytes, so that the reads
/// cannot be dropped.
std::uint8_t plain_read(const Call& call, const TensorView& view);

void plain_copy(const Call& call, const void* from, void* to, int64_t bytes);

struct CeilingKernels {
  std::uint8_t (*read)(const std::uint8_t* data, int64_t bytes);
  void (*copy)(const std::uint8_t* from, std::uint8_t* to, int64_t bytes);
};

}  // namespace tilewright::cpu
