// The first launch of a grouped product: it checks the offsets, and lists the bands.
#include "ops/mx/matmul/cuda/read_offsets.h"

#include "cuda/index_report.cuh"
#include "ops/mx/matmul/cuda/list_bands.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

__global__ void __launch_bounds__(list_threads)
    read_offsets(const __grid_constant__ OffsetsArgs args) {
  const auto least = [&](int i) { return i > 0 ? args.offsets[i - 1] : 0; };
  const int bad = find_first(args.groups + 1, [&](int i) {
    return args.offsets[i] < least(i) || args.offsets[i] >= args.finding.allowed.end;
  });
  if (bad >= 0 && threadIdx.x == 0 && args.report != nullptr) {
    report_to_host(args.report, args.finding, [&](IndexReport::Finding& finding) {
      finding.allowed.begin = least(bad);
      finding.position = bad;
      finding.value = args.offsets[bad];
    });
  }

  // The rows before the first group, and those after the last, count as groups too.
  const int groups = bad >= 0 ? 0 : args.groups;
  const auto boundary = [&](int i) -> int64_t {
    if (i < 0) return 0;
    if (i > groups || bad >= 0) return args.rows.size();
    return min(max(args.offsets[i], args.rows.begin), args.rows.end) - args.rows.begin;
  };
  list_bands(args.list, groups + 2, [&](int i) {
    return Group{{boundary(i - 1), boundary(i)}, i == 0 || i > groups ? Band::no_group : i - 1};
  });
}

}  // namespace

Kernel<OffsetsArgs> offsets_kernel() { return entry<read_offsets>(); }

}  // namespace tilewright::mx::on_cuda
