// Sums the incoming gradient over each group's rows, which gives the gradient of the bias.
#include "ops/mx/matmul/cpu/bias_gradient.h"

#include <array>

namespace tilewright::mx::on_cpu {

// A unit of work is a strip of one group's columns, summed in float64. Consecutive units belong to
// different groups, so that large and small groups are spread over the workers.
void sum_groups(const cpu::Call& call, const RowReader& grad, std::span<const int64_t> offsets,
                int64_t n, const RowWriter& out) {
  constexpr int64_t strip = 512;
  const int64_t groups = std::ssize(offsets) - 1;
  const Split split(groups * ceil_div(n, strip),
                    call.hardware((offsets.back() - offsets[0]) * n * bytes_of<float>).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t unit) {
    const auto group = static_cast<std::size_t>(unit % groups);
    const Range cols = nth_part(unit / groups, strip, n);
    std::array<float, strip> values{};
    std::array<double, strip> sums{};
    for (int64_t row = offsets[group]; row < offsets[group + 1]; ++row) {
      grad.read(row, cols, values.data());
      std::transform(sums.begin(), sums.begin() + cols.size(), values.begin(), sums.begin(),
                     [](double sum, float value) { return sum + value; });
    }
    std::ranges::transform(sums, values.begin(),
                           [](double sum) { return static_cast<float>(sum); });
    call.kernels<RowKernels>().finish(out.part(unit % groups, cols), {values.data()});
  });
}

}  // namespace tilewright::mx::on_cpu
