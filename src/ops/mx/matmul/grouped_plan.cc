#include "ops/mx/matmul/grouped_plan.h"

#include "ops/mx/matmul/grouped.h"

namespace tilewright::mx {
namespace {

/// Narrow units balance better, and wide ones read the rows of a band less often.
template <class PlanBand>
auto deal_out(const Wave& wave, int64_t cols, int64_t granule, const Hardware& hardware,
              PlanBand plan_band) {
  constexpr int64_t units_per_worker = 16;
  hardware.require(grouped_name, 0);
  const auto cost_of = [](int64_t rows) { return rows + MatmulPlan::rows_worth_a_read; };
  const int64_t total = wave.rows.size() + (std::ssize(wave.bands) * cost_of(0));

  WavePlan<decltype(plan_band(0, hardware))> plan;
  plan.cols = cols;
  int64_t units = 0;
  for (const Band& band : wave.bands) {
    plan.bands.push_back(plan_band(band.rows.size(), {1, hardware.fast_memory}));
    const int64_t wanted =
        ceil_div(units_per_worker * hardware.workers * cost_of(band.rows.size()), total);
    const int64_t width = round_up(std::max<int64_t>(ceil_div(cols, wanted), 1), granule);
    plan.units.push_back({units, width});
    units += ceil_div(cols, width);
  }
  plan.split = Split(units, hardware.workers);
  return plan;
}

}  // namespace

std::vector<Wave> make_waves(std::span<const int64_t> offsets) {
  std::vector<Wave> waves;
  for (std::size_t group = 0; group + 1 < offsets.size(); ++group) {
    const int64_t end = offsets[group + 1];
    for (int64_t row = offsets[group]; row < end;) {
      const int64_t height = std::min(band_height(end - row), end - row);
      if (waves.empty() || waves.back().rows.size() + height > Wave::max_rows) {
        waves.push_back({{row, row}, {}});
      }
      Wave& wave = waves.back();
      wave.bands.push_back(
          {static_cast<int64_t>(group), {wave.rows.size(), wave.rows.size() + height}});
      wave.rows.end = row += height;
    }
  }
  return waves;
}

WavePlan<MatmulPlan> make_grouped_plan(const Wave& wave, int64_t n, int64_t k, MXFormat weights,
                                       const Hardware& hardware) {
  // An expert's gate and up share the columns, and each wants whole granules.
  return deal_out(wave, n, 2 * MatmulPlan::col_granule, hardware,
                  [&](int64_t rows, const Hardware& one) {
                    return make_matmul_plan({rows, n, k}, weights, one);
                  });
}

WavePlan<BackwardPlan> make_grouped_backward_plan(const Wave& wave, int64_t n, int64_t k,
                                                  const Hardware& hardware) {
  return deal_out(wave, k, block_size, hardware, [&](int64_t rows, const Hardware& one) {
    return make_backward_plan({rows, n, k}, one);
  });
}

int64_t equivalent_bytes(const Wave& wave, int64_t n, int64_t k) {
  int64_t bytes = 0;
  for (const Band& band : wave.bands) {
    bytes = std::min(bytes + equivalent_bytes({band.rows.size(), n, k}), max_elements);
  }
  return bytes;
}

}  // namespace tilewright::mx
