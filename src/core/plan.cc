// Checks the hardware that a plan is given, and prints a plan for `tilewright plan`.
#include "core/plan.h"

#include "core/text.h"
#include "tilewright/error.h"

namespace tilewright {

void Hardware::require(std::string_view op, int64_t smallest_tile_bytes) const {
  if (workers < 1) throw ValueError(text(op, ": workers must be at least 1, got ", workers));
  if (fast_memory < smallest_tile_bytes) {
    throw ValueError(text(op, ": fast memory must hold one tile of ", smallest_tile_bytes,
                          " bytes, got ", fast_memory));
  }
}

std::ostream& operator<<(std::ostream& stream, const PlanSummary& summary) {
  const Split& split = summary.split;
  stream << summary.op << ": " << counted(split.units, summary.unit) << " over "
         << counted(split.workers, "worker");
  if (split.workers == 0) return stream << '\n';

  const int64_t fewest = split.units / split.workers;
  stream << ", ";
  if (split.units % split.workers != 0) stream << fewest << " or ";
  stream << counted(split.share(0).size(), summary.unit) << " a worker\n";
  stream << "tile: " << summary.tile << ", " << summary.tile_bytes << " bytes of fast memory\n";
  for (const std::string& note : summary.notes) stream << note << '\n';
  for (std::size_t worker = 0; worker < summary.shares.size(); ++worker) {
    stream << "worker " << worker << ": " << summary.shares[worker] << '\n';
  }
  return stream;
}

}  // namespace tilewright
