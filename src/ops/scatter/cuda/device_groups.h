// One call's index on a GPU, in whichever form a pass needs.
#pragma once

#include "cuda/call.h"
#include "ops/scatter/cuda/scatter_cuda_plan.h"
#include "ops/scatter/grouping.h"

namespace tilewright::scatter::on_cuda {

/// `positions` are the strides that turn a place in `entries` into a row-major one in `given`. The
/// caller must point `first_bad` at zeroed memory.
CheckedIndex checked_index(const cuda::Call& call, const char* name, const TensorView& entries,
                           const Dims& positions, const TensorView& given, int64_t limit);

class DeviceGroups {
 public:
  DeviceGroups(cuda::Call& call, const Grouping& grouping);

  /// The plan of the general folds, which includes the launches that prepare the index.
  const CudaMeanPlan& plan() const { return plan_; }

  /// The caller must point `first_bad` of its copy at zeroed memory.
  const CheckedIndex& checked() const { return index_; }

  /// Each row's key. A row that is skipped has a key of `Sizes::keys()` or more.
  const std::uint32_t* keys();

  const SortedEntries& sorted();

  /// Sorts the index into `words`, in the layout that `scatter_plan` stores.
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
