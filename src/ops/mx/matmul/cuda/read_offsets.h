// The arguments of the kernel that turns a grouped product's offsets into bands.
#pragma once

#include "cuda/index_report.h"
#include "ops/mx/matmul/cuda/bands.h"

namespace tilewright::mx::on_cuda {

/// For one block. If any offset is bad, no row is in a group.
struct OffsetsArgs {
  Integers offsets;
  int groups;
  Range rows;  ///< Those to list, which the bands count from.
  BandList list;
  cuda::IndexReport::Finding finding;
  cuda::IndexReport* report;  ///< May be null.
};

cuda::Kernel<OffsetsArgs> offsets_kernel();

}  // namespace tilewright::mx::on_cuda
