// One call's index on a GPU, in whichever form a pass needs.
#pragma once

#include "cuda/call.h"
#include "ops/scatter/cuda/scatter_cuda_plan.h"
#include "ops/scatter/grouping.h"

namespace tilewright::scatter::on_cuda {

class DeviceGroups {
 public:
  DeviceGroups(cuda::Call& call, const Grouping& grouping);

  /// For the general folds. Its first launches are those of the index.
  const CudaMeanPlan& plan() const { return plan_; }

  /// `first_bad` is left for the caller to point at zeroed memory.
  const CheckedIndex& checked() const { return index_; }

  /// Each row's key; one that is not less than `Sizes::keys` if it is skipped.
  const std::uint32_t* keys();

  const SortedEntries& sorted();

  /// Fills the words of a plan.
  SortedEntries sort_into(std::int32_t* words);

 private:
  void find_keys();
  SortedEntries parts_of(std::int32_t* words) const;

  cuda::Call& call_;
  const Grouping& grouping_;
  CudaMeanPlan plan_;
  CheckedIndex index_;
  std::uint32_t* keys_ = nullptr;
  std::int32_t* positions_ = nullptr;
  std::optional<SortedEntries> sorted_;
};

}  // namespace tilewright::scatter::on_cuda
