#pragma once

#include <span>
#include <vector>

#include "core/staging.h"

namespace tilewright::finite {

/// A list as runs of memory without gaps. A tensor whose elements are no such run, in any order,
/// is staged.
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
