// Numbers the blocks of a list of tensors, and deals them out to workers.
#include "ops/finite/scan_plan.h"

#include <utility>

#include "ops/finite/non_finite_check.h"

namespace tilewright::finite {

Plan::Plan(std::vector<int64_t> tensor_bytes, const Hardware& hardware)
    : tensor_bytes_(std::move(tensor_bytes)), step_blocks_(hardware.fast_memory / block_bytes) {
  hardware.require(op_name, block_bytes);
  first_block_.reserve(tensor_bytes_.size() + 1);
  first_block_.push_back(0);
  for (const int64_t bytes : tensor_bytes_) {
    first_block_.push_back(first_block_.back() + ceil_div(bytes, block_bytes));
  }
  split_ = Split(first_block_.back(), hardware.workers);
  if (split_.workers > 0) step_blocks_ = std::min(step_blocks_, split_.share(0).size());
}

std::size_t Plan::tensor_of(int64_t block) const {
  const auto after = std::ranges::upper_bound(first_block_, block);
  return static_cast<std::size_t>(after - first_block_.begin() - 1);
}

PlanSummary Plan::summary() const {
  PlanSummary result{
      .op = op_name,
      .unit = "block",
      .split = split_,
      .tile = counted(step_blocks_, "block"),
      .tile_bytes = step_blocks_ * block_bytes,
      .notes = {text("a block is ", block_bytes, " bytes of one tensor")},
  };
  for (int64_t worker = 0; worker < split_.workers; ++worker) {
    const Range share = split_.share(worker);
    const std::size_t first = tensor_of(share.begin);
    const std::size_t last = tensor_of(share.end - 1);
    result.shares.push_back(text(counted(share.size(), "block"), ", from tensor ", first, " byte ",
                                 bytes_in(first, share).begin, " to tensor ", last, " byte ",
                                 bytes_in(last, share).end - 1));
  }
  return result;
}

}  // namespace tilewright::finite
