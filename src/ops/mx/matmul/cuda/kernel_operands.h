// A product's tensors, as its kernels take them.
#pragma once

#include "cuda/call.h"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx::on_cuda {

/// Activations, whether plain floats or an MX tensor, ready for the pass that packs them.
struct Source {
  cuda::Rows data;
  cuda::Rows scale;
  cuda::Kernel<PackArgs> pack;
  int terms;
  bool can_fold = false;
  TensorScales tensor_scales = {};

  /// The tensor scales of the rows that start at `first`.
  TensorScales token_scales(int64_t first) const;
};

Source source_of(cuda::Call& call, const Activations& a);

/// `view`, or a copy of it, with dense rows that lie one stride apart.
TensorView as_matrix(cuda::Call& call, const TensorView& view);

Integers integers_of(cuda::Call& call, const TensorView& view);

/// Weights [N, K] with a bias [N], or one of each for every group.
class Matrices {
 public:
  Matrices(cuda::Call& call, const MXTensor& b, const std::optional<TensorView>& given_bias = {});

  /// Whether every row of every matrix starts at a multiple of `bytes`.
  bool is_aligned(int64_t bytes) const;

  /// Whether every row's scales start at a multiple of the number that a run has.
  bool has_aligned_scales() const;

  /// Describes the weights and their `result` for the portable kernel.
  Factor factor(const Result& result) const;

  MXFormat format;
  int64_t groups = 1;
  WeightRows weights{};  ///< The first group's weights.
  GroupStrides strides;
  TensorScales tensor_scales;
  Bias bias;

 private:
  cuda::Rows data_rows_;
  cuda::Rows scale_rows_;
};

/// Describes the rows of `view` from `first` on. They must lie one stride apart.
Result result_of(const MutableTensorView& view, int64_t first = 0, const Bias& bias = {});

/// Views a partial product as the matrix kernels write it, with a row for each token of each part.
MutableTensorView view_of(const Partial& partial);

/// Takes several buffers in one allocation, because an allocation through Python costs as much as a
/// launch.
template <std::size_t count>
std::array<void*, count> take_together(Scratch& scratch, const int64_t (&bytes)[count]) {
  constexpr auto alignment = static_cast<int64_t>(Scratch::alignment);
  int64_t total = 0;
  for (const int64_t size : bytes) total += round_up(size, alignment);
  auto* next = scratch.take<std::byte>(total);
  std::array<void*, count> parts{};
  for (std::size_t i = 0; i < count; next += round_up(bytes[i++], alignment)) parts[i] = next;
  return parts;
}

}  // namespace tilewright::mx::on_cuda
