#pragma once

#include <vector>

#include "core/plan.h"

namespace tilewright::finite {

/// Each tensor is rounded up to whole blocks and the list is dealt out as one run of them, so a
/// large tensor spans workers and small ones share a worker.
class Plan {
 public:
  static constexpr int64_t block_bytes = 32;

  /// The fewest blocks that are worth taking over from another worker.
  static constexpr int64_t least_run = 1024;

  Plan(std::vector<int64_t> tensor_bytes, const Hardware& hardware);

  const Split& split() const { return split_; }

  /// Calls `visit(tensor, bytes)` for each step of some blocks, until it returns false.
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
  std::vector<int64_t> first_block_;  ///< Of each tensor, then the total.
  int64_t step_blocks_;
  Split split_;
};

}  // namespace tilewright::finite
