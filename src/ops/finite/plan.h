#pragma once

#include <vector>

#include "core/plan.h"

namespace tilewright::finite {

/// Each tensor is rounded up to whole blocks and the list is dealt out as one run of them, so a
/// large tensor spans workers and small ones share a worker.
class Plan {
 public:
  static constexpr int64_t block_bytes = 32;

  Plan(std::vector<int64_t> tensor_bytes, const Hardware& hardware);

  const Split& split() const { return split_; }

  /// Calls `visit(tensor, bytes)` for each step of a worker's share, until it returns false.
  template <class Visit>
  void for_each_step(int64_t worker, Visit visit) const {
    const Range share = split_.share(worker);
    std::size_t tensor = tensor_of(share.begin);
    for (int64_t block = share.begin; block < share.end;) {
      while (first_block_[tensor + 1] <= block) ++tensor;
      const int64_t end = std::min({share.end, first_block_[tensor + 1], block + step_blocks_});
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
