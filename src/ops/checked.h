// An operator's inputs once they have passed its checks, so that no later step repeats them.
//
// A call has two steps. Constructing a `Checked` checks the inputs, and finds what the results must
// be. The operator's `check_results_and_run` takes that value and does the rest. A public function
// is the two steps in a row, and an export to Python allocates the results between them.
#pragma once

#include <utility>

#include "core/checks.h"

namespace tilewright {

/// The namespace of `Inputs` must declare `check_inputs(Checks&, const Inputs&)`. The constructor
/// always calls it, and the inputs cannot change afterwards, so no `Checked` holds bad inputs.
template <class Inputs>
class Checked {
 public:
  using Specs = decltype(check_inputs(std::declval<Checks&>(), std::declval<const Inputs&>()));

  /// `op` is the operator's name in messages, and must outlive any work on a GPU.
  Checked(const char* op, const Inputs& inputs)
      : op_(op), checks_(op), inputs_(inputs), specs_(check_inputs(checks_, inputs_)) {}

  const char* op() const { return op_; }
  const Inputs& inputs() const { return inputs_; }

  /// What `check_inputs` returned, which tells what the results must be.
  const Specs& specs() const { return specs_; }

  /// The checks to go on with. They remember the inputs' device, which the results must share.
  Checks checks() const { return checks_; }

 private:
  const char* op_;
  Checks checks_;
  Inputs inputs_;
  Specs specs_;
};

}  // namespace tilewright
