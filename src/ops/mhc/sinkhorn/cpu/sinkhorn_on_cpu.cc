// Carries out mhc_sinkhorn and its backward pass on the CPU.
#include "ops/mhc/sinkhorn/sinkhorn.h"

#include "cpu/call.h"
#include "ops/mhc/sinkhorn/cpu/sinkhorn_kernels.h"

namespace tilewright::mhc {

using namespace on_cpu;

void run(cpu::Call& call, const SinkhornJob& job, const MutableTensorView& out_view) {
  const Shape shape = shape_of(job.logits);
  const int axes = job.logits.rank() - 2;
  const int64_t entries = shape.streams * shape.streams;
  const Table logits(call.input(job.logits, 2), axes, entries);
  const Table grad(call.optional_input(job.grad, 2), axes, entries);
  const MutableTensorView out = call.output(out_view, 2);
  const MutableTable result(out, axes, entries);

  // An iteration takes about as long as moving the matrix would.
  const Hardware hardware = call.hardware(byte_count(out) * job.options.iters);
  const Split split(ceil_div(shape.tokens, max_block), hardware.workers);
  const SinkhornBlock whole{max_block, shape.streams, job.options};
  const auto divisors =
      call.worker_buffers<float>(job.grad ? whole.divisor_count() : 0, split.workers);

  const auto& kernels = call.kernels<SinkhornKernels>();
  cpu::for_each_unit(split, [&](int64_t worker, int64_t unit) {
    PerToken values[max_streams * max_streams];
    PerToken gradients[max_streams * max_streams];
    const Range tokens = nth_part(unit, max_block, shape.tokens);
    const SinkhornBlock block{tokens.size(), shape.streams, job.options};
    kernels.read(logits, tokens, values);
    if (job.grad) {
      kernels.read(grad, tokens, gradients);
      kernels.sinkhorn_backward(block, values, gradients, divisors[worker]);
    } else {
      kernels.sinkhorn(block, values);
    }
    kernels.write(result, tokens, job.grad ? gradients : values);
  });
}

}  // namespace tilewright::mhc
