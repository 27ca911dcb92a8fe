// The launches of the backward product on a GPU, as a pure function of its shape and the GPU.
#pragma once

#include "ops/mx/matmul/cuda/bands.h"

namespace tilewright::mx::on_cuda {

Cut make_cuda_backward_cut(int64_t rows, int64_t groups);

}  // namespace tilewright::mx::on_cuda
