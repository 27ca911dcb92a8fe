// The checks of mx_fit.
#include "ops/dispatch.h"
#include "ops/mx/fit/fit.h"

namespace tilewright::mx {

FitResults<ResultSpec> check_inputs(Checks& check, const FitInputs& inputs) {
  const Argument weight{"weight", inputs.weight};
  const int64_t block = describe(inputs.format).block;
  check.tensor(weight, {DType::float32});
  if (weight->rank() != 2 || weight->shape[1] % block != 0) {
    check.fail("weight must have shape [N, K] with K a multiple of ", block, ", got ",
               weight->shape);
  }
  const int64_t n = weight->shape[0];
  const int64_t k = weight->shape[1];
  if (inputs.feedback) {
    check.optional_tensor({"order", inputs.feedback->order, {DType::int64}, {k}});
    check.optional_tensor({"factor", inputs.feedback->factor, {DType::float32}, {k, k}});
  }
  return {.data = {DType::uint8, {n, data_bytes(inputs.format, k)}},
          .scale = {DType::uint8, {n, block_count(inputs.format, k)}}};
}

void check_results_and_run(const Checked<FitInputs>& checked,
                           const FitResults<MutableTensorView>& out, const Context& context) {
  const FitInputs& inputs = checked.inputs();
  const FitResults<ResultSpec>& specs = checked.specs();
  const auto& feedback = inputs.feedback;
  checked.checks().results(
      {Expected::as("data", out.data, specs.data), Expected::as("scale", out.scale, specs.scale)},
      {{"weight", inputs.weight},
       feedback ? OptionalArgument("order", feedback->order) : OptionalArgument("order"),
       feedback ? OptionalArgument("factor", feedback->factor) : OptionalArgument("factor")});
  dispatch(checked.op(), inputs.weight.device, context,
           [&](cpu::Call& call) { run_fit(call, inputs, out); });
}

}  // namespace tilewright::mx
