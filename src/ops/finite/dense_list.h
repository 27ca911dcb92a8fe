// A list of tensors as runs of memory without gaps, which is what the gradient kernels take.
#pragma once

#include <span>
#include <vector>

#include "core/staging.h"

namespace tilewright::finite {

/// The order of a tensor's elements does not matter here, so a transposed tensor is still one run.
/// Any tensor that is not a run is copied into scratch memory.
class DenseList {
 public:
  struct Run {
    void* data;
    int64_t bytes;
    DType dtype;
  };

  DenseList(Staging& staging, std::span<const TensorView> tensors);
  DenseList(Staging& staging, std::span<const MutableTensorView> tensors);

  std::span<const Run> runs() const { return runs_; }

 private:
  void add(const TensorView& dense);

  std::vector<Run> runs_;
};

}  // namespace tilewright::finite
