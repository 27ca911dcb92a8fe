// The public mhc_coefficients, mhc_pre and mhc_post_pre: their checks, and the staging that their
// back ends share.
#include "ops/dispatch.h"
#include "ops/mhc/pre/pre_checked.h"

namespace tilewright {
namespace mhc {

void check_results_and_run(const Checked<PreInputs>& checked, const PreResults& results,
                           const Context& context) {
  Checks check = checked.checks();
  const PreInputs& in = checked.inputs();
  const PreSpecs& specs = checked.specs();
  const PreJob job{checked.op(), in, results.coefficients, results.h_in, results.post};
  if (job.out.h_post) check_not_head(check, in, "out.h_post");
  if (job.out.h_res) check_not_head(check, in, "out.h_res");
  std::optional<TensorView> new_x;
  OptionalArgument h_res{"h_res"};
  OptionalArgument h_out{"h_out"};
  OptionalArgument h_post{"h_post"};
  if (job.post) {
    const PostInputs& post = job.post->inputs;
    check_inputs(check, post);
    new_x = job.post->new_x;
    h_res = {"h_res", post.h_res};
    h_out = {"h_out", post.h_out};
    h_post = {"h_post", post.h_post};
  }
  check.results({Expected::like("new_x", new_x, in.x, /*may_overwrite=*/"x"),
                 Expected::as("h_in", job.h_in, specs.h_in),
                 Expected::as("out.h_pre", job.out.h_pre, specs.gates),
                 Expected::as("out.h_post", job.out.h_post, specs.gates),
                 Expected::as("out.h_res", job.out.h_res, specs.h_res),
                 Expected::as("out.projection", job.out.projection, specs.projection)},
                {{"x", in.x},
                 h_res,
                 h_out,
                 h_post,
                 {"weight", in.parameters.weight},
                 {"scale", in.parameters.scale},
                 {"bias", in.parameters.bias}});
  if (in.shape().tokens == 0) return;
  dispatch(job.op, in.x.device, context, [&](auto& call) { run(call, job); });
}

PreSpecs check_inputs(Checks& check, const PreInputs& inputs) {
  check_streams(check, inputs.x);
  const auto [tokens, n, width] = shape_of(inputs.x);
  if (n < 1 || n > max_streams) {
    check.fail("x must have shape [..., n, D] with n from 1 to ", max_streams, ", got ",
               inputs.x.shape);
  }
  const Argument weight{"weight", inputs.parameters.weight};
  check.tensor(weight, {DType::float32});
  const bool is_head = weight->shape == Dims{n, n * width};
  const int64_t mixes = is_head ? n : n * (n + 2);
  if (weight->shape != Dims{mixes, n * width}) {
    check.fail("weight must have shape ", Dims{mixes, n * width}, ", or ", Dims{n, n * width},
               " for h_pre alone, to match x ", inputs.x.shape, ", got ", weight->shape);
  }
  const Argument scale{"scale", inputs.parameters.scale};
  check.tensor(scale, {DType::float32});
  if (!is_head || scale->shape != Dims{3}) check.shape(scale, {is_head ? 1 : 3}, weight);
  const Argument bias{"bias", inputs.parameters.bias};
  check.tensor(bias, {DType::float32});
  check.shape(bias, {mixes}, weight);
  check_options(check, inputs.options);
  return {.h_in = {inputs.x.dtype, per_token(inputs.x, {width})},
          .gates = {DType::float32, per_token(inputs.x, {n})},
          .h_res = {DType::float32, per_token(inputs.x, {n, n})},
          .projection = {DType::float32, per_token(inputs.x, {mixes + 1})}};
}

void check_not_head(const Checks& check, const PreInputs& inputs, const char* name) {
  if (inputs.shape().is_head()) {
    check.fail(name, " must be absent, since weight ", inputs.parameters.weight.shape,
               " gives h_pre alone");
  }
}

MhcParameters staged(Staging& call, const MhcParameters& parameters) {
  return {call.input(parameters.weight, 1), call.input(parameters.scale, 1),
          call.input(parameters.bias, 1)};
}

PreOutputs::PreOutputs(Staging& call, const PreJob& job)
    : h_in(call.optional_output(job.h_in, 1)),
      h_pre(call.optional_output(job.out.h_pre, 1)),
      h_post(call.optional_output(job.out.h_post, 1)),
      h_res(call.optional_output(job.out.h_res, 2)),
      projection(call.optional_output(job.out.projection, 1)) {}

}  // namespace mhc

void mhc_coefficients(const TensorView& x, const MhcParameters& parameters,
                      const MhcCoefficients& out, const MhcOptions& options,
                      const Context& context) {
  const Checked checked(mhc::coefficients_name, mhc::PreInputs{x, parameters, options});
  check_results_and_run(checked, {out}, context);
}

void mhc_pre(const TensorView& x, const MhcParameters& parameters, const MutableTensorView& h_in,
             const MhcCoefficients& out, const MhcOptions& options, const Context& context) {
  const Checked checked(mhc::pre_name, mhc::PreInputs{x, parameters, options});
  check_results_and_run(checked, {out, h_in}, context);
}

void mhc_post_pre(const TensorView& x, const std::optional<TensorView>& h_res,
                  const TensorView& h_out, const TensorView& h_post,
                  const MhcParameters& parameters, const MutableTensorView& new_x,
                  const MutableTensorView& h_in, const MhcCoefficients& out,
                  const MhcOptions& options, const Context& context) {
  const mhc::PostStep post{{x, h_res, h_out, h_post}, new_x};
  const Checked checked(mhc::post_pre_name, mhc::PreInputs{x, parameters, options});
  check_results_and_run(checked, {out, h_in, post}, context);
}

}  // namespace tilewright
