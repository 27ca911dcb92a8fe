// Chooses the bands of the backward product on a GPU.
#include "ops/mx/matmul/cuda/backward_plan.h"

#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"
#include "ops/mx/matmul/cuda/portable_backward.h"

namespace tilewright::mx::on_cuda {

Cut make_cuda_backward_cut(int64_t rows, int64_t groups) {
  require_below(grouped_backward_name, "M", rows, 36);
  require_below(grouped_backward_name, "E", groups, 30);
  return cut_of(rows, groups + 2, 1, backward_tile);
}

}  // namespace tilewright::mx::on_cuda
