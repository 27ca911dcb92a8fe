// The CPU's plan for non_finite_check, and for the norm and the scaling of a list of tensors.
#pragma once

#include <vector>

#include "core/plan.h"

namespace tilewright::finite {

/// The unit of work is a *block* of 32 bytes. Each tensor is rounded up to whole blocks, and the
/// blocks are numbered through the list, so a large tensor spans workers and small ones share a
/// worker.
class Plan {
 public:
  static constexpr int64_t block_bytes = 32;

  /// The fewest blocks that are worth taking over from another worker.
  static constexpr int64_t least_run = 1024;

  Plan(std::vector<int64_t> tensor_bytes, const Hardware& hardware);

  const Split& split() const { return split_; }

  /// Cuts `blocks` into steps that lie within one tensor and fit fast memory, and calls
  /// `visit(tensor, bytes)` for each until it returns false.
  template <class Visit>
  void for_each_step(Range blocks, Visit visit) const {
    std::size_t tensor = tensor_of(blocks.begin);
    for (int64_t block = blocks.begin; block < blocks.end;) {
      while (first_block_[tensor + 1] <= block) ++tensor;
      const int64_t end = std::min({blocks.end, first_block_[tensor + 1], block + step_blocks_});
      if (!visit(tensor, bytes_in(tensor, {block, end}))) return;
      block = end;
    }
  }

  PlanSummary summary() const;

 private:
  std::size_t tensor_of(int64_t block) const;

  Range bytes_in(std::size_t tensor, Range blocks) const {
    return {(blocks.begin - first_block_[tensor]) * block_bytes,
            std::min((blocks.end - first_block_[tensor]) * block_bytes, tensor_bytes_[tensor])};
  }

  std::vector<int64_t> tensor_bytes_;
  std::vector<int64_t> first_block_;  ///< Each tensor's first block, then the total.
  int64_t step_blocks_;
  Split split_;
};

}  // namespace tilewright::finite
