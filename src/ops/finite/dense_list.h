#pragma once

#include <span>
#include <vector>

#include "core/staging.h"

namespace tilewright::finite {

/// A list as runs of memory without gaps. A tensor whose elements are no such run, in any order,
/// is copied.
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

  /// Returns the copies of mutable tensors to their places.
  void finish(const Staging& staging) const;

 private:
  void add(const TensorView& dense);

  std::vector<Run> runs_;
  std::vector<Output> copies_;
};

}  // namespace tilewright::finite
