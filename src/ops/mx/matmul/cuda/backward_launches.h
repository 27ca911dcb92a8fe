// The launches of the backward passes, with or without groups.
#pragma once

#include "ops/mx/matmul/cuda/kernel_operands.h"

namespace tilewright::mx::on_cuda {

/// Computes out = grad * b, for a `grad` from `as_matrix`. With `list`, `b` has a matrix for each
/// group. With `sources`, row r of `out` is computed from row sources[r] of `grad`.
void multiply_by_weights(const cuda::Call& call, const TensorView& grad, const Matrices& b,
                         const MutableTensorView& out,
                         const std::optional<BandList>& list = std::nullopt,
                         const int* sources = nullptr);

/// Sums the rows of `grad` into `out` [N]. With offsets, it sums each group's rows into `out` [E,
/// N].
void sum_rows(const cuda::Call& call, const TensorView& grad, const MutableTensorView& out,
              Integers offsets = {});

}  // namespace tilewright::mx::on_cuda
