// The two steps of a call of mhc_sinkhorn or its backward pass, as ops/checked.h describes them.
#pragma once

#include "ops/checked.h"
#include "ops/mhc/sinkhorn/sinkhorn.h"

namespace tilewright::mhc {

ResultSpec check_inputs(Checks& check, const SinkhornJob& job);
void check_results_and_run(const Checked<SinkhornJob>& checked, const MutableTensorView& out,
                           const Context& context);

}  // namespace tilewright::mhc
