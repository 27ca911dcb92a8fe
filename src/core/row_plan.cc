// Cuts a matrix into tiles of whole rows or of pieces of rows, and describes the result in words.
#include "core/row_plan.h"

#include "core/text.h"

namespace tilewright {
namespace {

std::string steps_text(int64_t rows, int64_t step) {
  const int64_t whole = rows / step;
  const int64_t rest = rows % step;
  if (rows <= step) return "in one step";
  const std::string first = whole == 1 ? text("steps of ", step) : text(whole, " steps of ", step);
  if (rest == 0) return text("in ", first);
  return text("in ", first, whole == 1 ? " and " : " and one of ", rest);
}

}  // namespace

PlanSummary RowPlan::summary(std::string_view op, std::string_view row) const {
  PlanSummary result{
      .op = std::string(op),
      .unit = std::string(share_rows ? "piece" : row),
      .split = split,
      .tile = text(counted(step, row), " x ", counted(std::min(piece, cols), "column")),
      .tile_bytes = tile_bytes,
  };
  for (int64_t worker = 0; worker < split.workers; ++worker) {
    const Range share = split.share(worker);
    const int64_t last = share.end - 1;
    if (share_rows) {
      result.shares.push_back(
          text(counted(share.size(), "piece"), ", from ", row, ' ', share.begin / pieces(),
               " column ", share.begin % pieces() * piece, " to ", row, ' ', last / pieces(),
               " column ", nth_part(last % pieces(), piece, cols).end - 1));
    } else {
      result.shares.push_back(text(
          counted(share.size(), row), ", ", share.begin, " to ", last, ", ",
          pieces() > 1 ? text("each in ", pieces(), " pieces") : steps_text(share.size(), step)));
    }
  }
  return result;
}

RowPlan plan_elementwise(const ElementwiseJob& job, const Hardware& hardware) {
  hardware.require(job.op, job.column_bytes * std::min(job.granule, job.cols));
  RowPlan plan{.rows = job.rows, .cols = job.cols, .split = {}};
  if (job.rows == 0 || job.cols == 0) return plan;

  const int64_t fitting = hardware.fast_memory / std::max<int64_t>(job.column_bytes, 1);
  plan.piece = std::min({job.cols, fitting, job.max_piece > 0 ? job.max_piece : job.cols});

  // With few rows, one extra row unbalances the workers. We then cut the rows until each worker
  // gets about eight pieces.
  constexpr int64_t units_per_worker = 8;
  constexpr int64_t vector_columns = 64;
  if (job.rows / units_per_worker < hardware.workers && job.rows % hardware.workers != 0) {
    const int64_t wanted = ceil_div(units_per_worker * hardware.workers, job.rows);
    plan.piece = std::min(plan.piece, round_up(ceil_div(job.cols, wanted), vector_columns));
  }

  plan.share_rows = plan.piece < job.cols;
  if (plan.share_rows) {
    plan.piece =
        round_down(plan.piece, plan.piece >= vector_columns ? vector_columns : job.granule);
  }
  plan.split = Split(job.rows * plan.pieces(), hardware.workers);
  if (!plan.share_rows) plan.step = std::min(fitting / job.cols, plan.split.share(0).size());
  plan.tile_bytes = plan.step * plan.piece * job.column_bytes;
  return plan;
}

}  // namespace tilewright
