// The launches of the backward passes, with or without groups.
#pragma once

#include "ops/mx/matmul/cuda/backward_plan.h"
#include "ops/mx/matmul/cuda/kernel_operands.h"

namespace tilewright::mx::on_cuda {

/// out = grad * b, for a `grad` from `as_matrix`. With `list`, `b` has a matrix for each group.
///
/// A tensor scale that is the same for all rows of a matrix multiplies the sums. Scales that vary
/// between rows multiply the gradient instead, in float32, which then takes three terms whatever
/// its dtype.
class BackwardProduct {
 public:
  /// Plans the product, and takes its scratch memory.
  BackwardProduct(cuda::Call& call, const TensorView& grad, const Matrices& b,
                  const MutableTensorView& out, const std::optional<BandList>& list = std::nullopt);

  /// With `sources`, row r of `out` is computed from row `first_row` + sources[r] of `grad`.
  void run(const int* sources = nullptr, int64_t first_row = 0) const;

 private:
  bool scales_vary() const { return b_.tensor_scales.stride != 0; }
  BackwardWork work(const std::optional<BandList>& list) const;

  const cuda::Call& call_;
  TensorView grad_;
  Matrices b_;
  cuda::Rows out_;
  DType out_dtype_;
  const Band* bands_;
  CudaBackwardPlan plan_;
  void* terms_ = nullptr;
  void* sums_ = nullptr;
};

/// Sums the rows of `grad` into `out` [N]. With offsets, it sums each group's rows into `out` [E,
/// N].
void sum_rows(const cuda::Call& call, const TensorView& grad, const MutableTensorView& out,
              Integers offsets = {});

}  // namespace tilewright::mx::on_cuda
