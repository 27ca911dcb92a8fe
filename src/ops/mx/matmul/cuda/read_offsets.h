// The arguments of the kernel that turns a grouped product's offsets into bands.
#pragma once

#include "cuda/index_report.h"
#include "ops/mx/matmul/cuda/bands.h"

namespace tilewright::mx::on_cuda {

/// The kernel runs as one block. If any offset is bad, it puts no row in a group.
struct OffsetsArgs {
  Integers offsets;
  int groups;
  Range rows;  ///< The rows to list. Bands count from the first of them.
  BandList list;
  cuda::IndexReport::Finding finding;
  cuda::IndexReport* report;  ///< May be null.
};

cuda::Kernel<OffsetsArgs> offsets_kernel();

}  // namespace tilewright::mx::on_cuda
