// The second step of a call of mhc_coefficients, mhc_pre or mhc_post_pre, as ops/checked.h
// describes it.
#pragma once

#include "ops/checked.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc {

struct PreResults {
  MhcCoefficients coefficients;
  std::optional<MutableTensorView> h_in = std::nullopt;
  std::optional<PostStep> post = std::nullopt;  ///< Its own inputs are checked with the results.
};

void check_results_and_run(const Checked<PreInputs>& checked, const PreResults& results,
                           const Context& context);

}  // namespace tilewright::mhc
