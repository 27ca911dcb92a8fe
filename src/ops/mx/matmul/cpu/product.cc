// Plans and runs a product on the CPU. Plain, grouped and backward products, and the experts, all
// take these steps:
//
//   1. Rows go in rounds, which bound the temporary memory. A band is one group's rows in a round.
//   2. Each band gets an engine, and then a plan that cuts it into tiles of that engine's geometry.
//   3. The activations are packed once, in the order in which the weights decode.
//   4. Workers take tiles. The engine decodes the weights, and leaves float32 sums.
//   5. The sums get their tensor scale and bias, and are rounded into the result.
#include "ops/mx/matmul/cpu/product.h"

#include <utility>

namespace tilewright::mx::on_cpu {

Operands backward_operands(const cpu::Call& call, const Matrices& b, const RowReader& grad,
                           int64_t rows) {
  const std::optional<float> least_scale = b.least_differing_scale();
  return {.direction = Direction::backward,
          .b = b,
          .terms = terms_of(call, grad, rows, b.n(), least_scale),
          .scales_activations = least_scale.has_value()};
}

Product::Product(cpu::Call& call, std::span<const Round> rounds, const Operands& operands)
    : call_(call), operands_(operands) {
  int64_t most_words = 0;
  int64_t most_floats = 0;
  int64_t workers = 0;
  for (const Round& round : rounds) {
    const auto& [bands, plan] = rounds_.emplace_back(plan_round(round));
    int64_t words = 0;
    for (const PackedBand& band : bands) words += round_up(band.size(), 16);
    for (const MatmulPlan& band : plan.bands)
      most_floats = std::max(most_floats, TileWorker::floats_for(band));
    most_words = std::max(most_words, words);
    workers = std::max(workers, plan.split.workers);
  }

  memory_ = call.worker_buffers<float>(most_floats, workers);
  Word* words = call.scratch().take<Word>(most_words);
  for (PlannedRound& round : rounds_) {
    for (Word* next = words; PackedBand& band : round.bands) {
      band.words = std::exchange(next, next + round_up(band.size(), 16));
    }
  }
}

Product::PlannedRound Product::plan_round(const Round& round) const {
  const Matrices& b = operands_.b;
  const int64_t matrices = operands_.count();
  const bool forward = operands_.direction == Direction::forward;
  const int64_t n = matrices * (forward ? b.n() : b.k());
  const int64_t k = forward ? b.k() : b.n();

  PlannedRound planned;
  std::vector<Geometry> geometries;
  for (const Band& band : round.bands) {
    const ProductKind kind{operands_.direction,
                           b.format(),
                           operands_.terms,
                           operands_.precision,
                           {band.rows.size(), n, k}};
    const Engine engine = choose_engine(kind, cpu::machine());
    PackedBand& packed = planned.bands.emplace_back(PackedBand{engine, band, k});
    if (operands_.activations && engine.geometry.packs_plain_bfloat16 &&
        k % engine.geometry.step == 0) {
      const auto [first, stride] = *operands_.activations;
      packed.as_given = {first + ((round.rows.begin + band.rows.begin) * stride), stride};
    }
    // A tile's columns are divided among the matrices, and each matrix needs whole granules.
    geometries.emplace_back(engine.geometry).col_granule *= matrices;
  }
  planned.plan =
      make_round_plan(round, n, k, geometries, call_.hardware(equivalent_bytes(round, n, k)));
  return planned;
}

void Product::run(std::size_t round, const RowReader& a, const RowSink& sink) const {
  const PlannedRound& planned = rounds_[round];
  pack_activations(call_, a, operands_.scales_activations ? &operands_.b : nullptr, planned.bands);
  cpu::for_each_unit(planned.plan.split, [&](int64_t worker, int64_t unit) {
    const auto [band, tile] = planned.plan.tile(unit);
    TileWorker(call_, operands_, planned.bands[band], planned.plan.bands[band], tile,
               memory_[worker])
        .run(sink);
  });
}

void Product::run(std::size_t round, const RowReader& a, const RowWriter& out) const {
  const auto finish = call_.kernels<RowKernels>().finish;
  run(round, a, [&out, finish](int64_t row, Range cols, std::span<const RowSums> sums) {
    finish(out.part(row, cols), sums[0]);
  });
}

}  // namespace tilewright::mx::on_cpu
