// Chooses between tables and segments for a sum on the CPU, and cuts the work into units.
#include "ops/scatter/scatter_work_plan.h"

#include <bit>

namespace tilewright::scatter {
namespace {

/// Gathering rows at random is about twice as slow as reading them in order. So narrow rows always
/// use tables, and wider rows use them while a table is small enough to stay in the cache. The
/// exception is a long index that is already sorted, whose segments read in order anyway.
bool prefers_tables(const Shape& shape, bool index_is_sorted) {
  constexpr int64_t cached_elements = int64_t{1} << 20;
  if (shape.width <= MeanPlan::max_narrow_width) return true;
  if (index_is_sorted && shape.length >= 16384) return false;
  return shape.segments <= cached_elements / shape.width;
}

void plan_tables(MeanPlan& plan, DType dtype, const Hardware& hardware) {
  const Shape& shape = plan.shape;
  const auto row_bytes = [&](int64_t cols) {
    return (cols * (size_of(dtype) + bytes_of<float>)) + bytes_of<int64_t>;
  };
  constexpr int64_t line = MeanPlan::max_narrow_width + 1;
  hardware.require(mean_name, row_bytes(std::min(shape.width, line)));

  // Each part has a table, which must be cleared and merged. We use at most one table for every 8
  // rows that the average segment has, because merging more would cost more than filling them.
  // Narrow rows with nearly as many segments as rows therefore use one worker.
  const int64_t affordable = shape.length / std::max<int64_t>(8 * shape.segments, 4096);
  const auto parts = static_cast<std::uint64_t>(std::clamp<int64_t>(affordable, 1, 64));
  plan.parts = static_cast<int64_t>(std::bit_floor(parts));
  plan.steps = shape.length;
  plan.part_length = ceil_div(shape.length, plan.parts);

  // If there are more workers than parts, several workers divide the columns of each part.
  const int64_t sharers = ceil_div(hardware.workers, shape.batches * plan.parts);
  const int64_t slices = round_up(ceil_div(shape.width, MeanPlan::max_tile_elements), sharers);
  plan.slice = round_up(ceil_div(shape.width, slices), line);
  while (plan.slice > line && row_bytes(plan.slice) > hardware.fast_memory) plan.slice -= line;
  plan.slice = std::min(plan.slice, shape.width);
  plan.tile_rows = std::min(MeanPlan::max_tile_elements / plan.slice,
                            hardware.fast_memory / row_bytes(plan.slice));
  plan.tile_bytes = plan.tile_rows * row_bytes(plan.slice);
}

void plan_segments(MeanPlan& plan, DType dtype, const Hardware& hardware) {
  const Shape& shape = plan.shape;
  plan.method = MeanPlan::Method::segments;
  plan.steps = shape.length + shape.segments;
  plan.part_length = MeanPlan::segment_part_steps;
  plan.parts = ceil_div(plan.steps, plan.part_length);
  plan.tile_rows = 4;
  const RowPlan slicing =
      plan_elementwise({.op = mean_name,
                        .rows = shape.batches * plan.parts,
                        .cols = shape.width,
                        .column_bytes = (plan.tile_rows * size_of(dtype)) + bytes_of<double>,
                        .max_piece = MeanPlan::max_tile_elements},
                       hardware);
  plan.slice = slicing.piece;
  plan.tile_bytes = slicing.tile_bytes / slicing.step;
}

MeanPlan plan_by(void (*method)(MeanPlan&, DType, const Hardware&), const Shape& shape, DType dtype,
                 const Hardware& hardware) {
  hardware.require(mean_name, 0);
  MeanPlan plan{.shape = shape, .split = {}};
  if (shape.batches == 0 || shape.width == 0 || shape.segments == 0) return plan;
  method(plan, dtype, hardware);
  plan.split = Split(shape.batches * plan.parts * plan.slices(), hardware.workers);
  return plan;
}

}  // namespace

RowPlan make_div_plan(int64_t rows, int64_t cols, DType dtype, const Hardware& hardware) {
  return plan_elementwise(
      {.op = div_name, .rows = rows, .cols = cols, .column_bytes = 2 * size_of(dtype)}, hardware);
}

MeanPlan make_mean_plan(const Shape& shape, DType dtype, bool index_is_sorted,
                        const Hardware& hardware) {
  return plan_by(prefers_tables(shape, index_is_sorted) ? plan_tables : plan_segments, shape, dtype,
                 hardware);
}

MeanPlan make_segment_plan(const Shape& shape, DType dtype, const Hardware& hardware) {
  return plan_by(plan_segments, shape, dtype, hardware);
}

PlanSummary MeanPlan::summary() const {
  const bool tables = method == Method::tables;
  PlanSummary result{
      .op = mean_name,
      .unit = "part",
      .split = split,
      .tile = text(counted(tile_rows, "row"), " x ", counted(slice, "column")),
      .tile_bytes = tile_bytes,
      .notes =
          {tables ? text("a part adds ", counted(part_length, "row"), " into a table of ",
                         counted(shape.segments, "segment"), ", which takes ",
                         shape.segments * ((slice * 12) + 8),
                         " bytes of main memory; a long, sorted index of wide rows needs no tables")
                  : text("a part is ", part_length, " steps over the sorted index: one for ",
                         "each row, and one to finish each segment")},
  };
  const auto place = [&](const Unit& at, int64_t step, int64_t col) {
    return text(shape.batches > 1 ? text("batch ", at.batch, ' ') : "", tables ? "row " : "step ",
                step, " column ", col);
  };
  for (int64_t worker = 0; worker < split.workers; ++worker) {
    const Range share = split.share(worker);
    const Unit first = unit(share.begin);
    const Unit last = unit(share.end - 1);
    result.shares.push_back(text(
        counted(share.size(), "part"), ", from ", place(first, first.steps.begin, first.cols.begin),
        " to ", place(last, std::max<int64_t>(last.steps.end - 1, 0), last.cols.end - 1)));
  }
  return result;
}

}  // namespace tilewright::scatter
