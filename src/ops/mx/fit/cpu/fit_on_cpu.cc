// Carries out mx_fit on the CPU. Rows are independent, so workers share them out in strips.
#include "cpu/call.h"
#include "ops/mx/fit/cpu/fit_kernels.h"
#include "ops/mx/fit/fit.h"

namespace tilewright::mx {

using namespace on_cpu;

namespace {

/// Returns an aligned copy. The kernel indexes with it, so it is checked here.
const int64_t* checked_order(cpu::Call& call, const TensorView& given, int64_t block) {
  const int64_t k = given.shape[0];
  const Rows columns(given, 1);
  auto* order = call.scratch().take<int64_t>(k);
  bool* is_taken = call.scratch().take<bool>(k);
  std::fill_n(is_taken, k, false);
  for (int64_t step = 0; step < k; ++step) {
    const int64_t column = order[step] = read<int64_t>(columns.at<int64_t>(step));
    if (column < 0 || column >= k || std::exchange(is_taken[column], true) ||
        column / block != order[round_down(step, block)] / block) {
      Checks(fit_name).fail("order must hold each column once, a block at a time, got ", column,
                            " at position ", step);
    }
  }
  return order;
}

}  // namespace

void run_fit(cpu::Call& call, const FitInputs& inputs, const FitResults<MutableTensorView>& out) {
  const int64_t n = inputs.weight.shape[0];
  const int64_t k = inputs.weight.shape[1];
  if (n == 0) return;
  const auto& feedback = inputs.feedback;
  const int64_t block = describe(inputs.format).block;
  const FitOperands operands{
      .format = inputs.format,
      .k = k,
      .weight = Rows(call.input(inputs.weight, 1), 1),
      .order = feedback ? checked_order(call, feedback->order, block) : nullptr,
      .factor = feedback ? Rows(call.input(feedback->factor, 1), 1) : Rows(),
      .data = MutableRows(call.output(out.data, 1), 1),
      .scale = MutableRows(call.output(out.scale, 1), 1),
  };
  const FitKernels& kernels = call.kernels<FitKernels>();

  // The search takes about as long as reading the weight this many times.
  constexpr int64_t cost_in_reads = 8;
  const Hardware hardware = call.hardware(cost_in_reads * byte_count(inputs.weight));
  const Split strips(ceil_div(n, kernels.strip_rows), hardware.workers);
  const auto errors =
      call.worker_buffers<float>(feedback ? k * kernels.strip_rows : 0, strips.workers);
  cpu::for_each_unit(strips, [&](int64_t worker, int64_t strip) {
    kernels.fit_strip(operands, nth_part(strip, kernels.strip_rows, n), errors[worker]);
  });
}

}  // namespace tilewright::mx
