// The public mhc_sinkhorn and its backward pass: their checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mhc/sinkhorn/sinkhorn_checked.h"

namespace tilewright {
namespace mhc {

ResultSpec check_inputs(Checks& check, const SinkhornJob& job) {
  const Argument logits{"logits", job.logits};
  check.tensor(logits, floats);
  check.min_rank(logits, 2, "[..., n, n]");
  const Shape shape = shape_of(job.logits);
  if (shape.streams != shape.width || shape.streams > max_streams) {
    check.fail("logits must have shape [..., n, n] with n at most ", max_streams, ", got ",
               logits->shape);
  }
  check_options(check, job.options);
  check.optional_tensor({"grad", job.grad, {DType::float32}, logits->shape});
  return {job.grad ? logits->dtype : DType::float32, logits->shape};
}

void check_results_and_run(const Checked<SinkhornJob>& checked, const MutableTensorView& out,
                           const Context& context) {
  Checks check = checked.checks();
  const SinkhornJob& job = checked.inputs();
  check.results({Expected::as("out", out, checked.specs())},
                {{"logits", job.logits}, {"grad", job.grad}});
  if (element_count(out) == 0) return;
  dispatch(job.op(), out.device, context, [&](auto& call) { run(call, job, out); });
}

void check_options(const Checks& check, const MhcOptions& options) {
  if (options.iters < 1 || options.iters > max_iters) {
    check.fail("iters must be in [1, ", max_iters, "], got ", options.iters);
  }
  for (const auto& [name, value] :
       {std::pair{"eps", options.eps}, {"norm_eps", options.norm_eps}}) {
    if (!std::isfinite(value) || value < 0) {
      check.fail(name, " must be finite and at least 0, got ", value);
    }
  }
}

}  // namespace mhc

void mhc_sinkhorn(const TensorView& logits, const MutableTensorView& out, const MhcOptions& options,
                  const Context& context) {
  const mhc::SinkhornJob job{logits, options};
  check_results_and_run(Checked(job.op(), job), out, context);
}

void mhc_sinkhorn_backward(const TensorView& grad, const TensorView& logits,
                           const MutableTensorView& out, const MhcOptions& options,
                           const Context& context) {
  const mhc::SinkhornJob job{logits, options, grad};
  check_results_and_run(Checked(job.op(), job), out, context);
}

}  // namespace tilewright
