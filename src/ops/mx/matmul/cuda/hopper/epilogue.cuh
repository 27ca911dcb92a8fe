// What becomes of a thread's sums: their scales and bias, and then the result or the activation.
#pragma once

#include "ops/mx/experts/gate.h"
#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"
#include "ops/mx/matmul/cuda/hopper/fp8_fold_decoder.cuh"
#include "ops/mx/matmul/cuda/hopper/fragment.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// What multiplies the sums of a thread's two rows, and what is then added to them.
template <class T>
class ScaleAndBias {
 public:
  __device__ void load(const HopperArgs& args, const Work& work, const Fragment<T>& fragment) {
    const bool is_first_part = work.rank == 0 && fragment.k_group == 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const HopperWeights& weights = args.weights[r];
      const int row = fragment.row_in_matrix(work, r);
      if (!work.has_weights || row >= args.n) continue;
      if (is_first_part) bias_[r] = bias_of(weights.bias, row, work.group);
      if constexpr (T::folded) {
        scale_[r] = FoldingDecoder::left_out(args.fold_scales.of_weights[row]);
      } else if constexpr (has_tensor_scale) {
        scale_[r] = ExactDecoder<T::format>::left_out * weights.tensor_scales.of(row, work.group);
      }
    }
  }

  /// Puts the finished `sums` into the fragment.
  template <int count>
  __device__ void apply(const HopperArgs& args, const Work& work, const float (&sums)[count],
                        Fragment<T>& fragment) const {
    // The pattern of first terms repeats after 24 tokens, so few of its bits are tested.
    const uint64_t first_terms =
        T::is_grouped(args) ? first_terms_from(work.token + (2 * fragment.quad_lane), args.terms)
                            : ~uint64_t{0};
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int r = i / 2 % 2;
      const float bias = (first_terms >> ((i / 4 % 3 * 8) + (i % 2)) & 1) != 0 ? bias_[r] : 0.0F;
      if constexpr (T::folded) {
        const auto* pairs =
            reinterpret_cast<const float2*>(args.fold_scales.of_tokens + work.token);
        const float2 tokens = pairs[(i / 4 * 4) + fragment.quad_lane];
        fragment.sums[i] = fmaf(sums[i], scale_[r] * (i % 2 == 1 ? tokens.y : tokens.x), bias);
      } else {
        fragment.sums[i] = has_tensor_scale ? fmaf(sums[i], scale_[r], bias) : sums[i] + bias;
      }
    }
  }

 private:
  static constexpr bool has_tensor_scale = describe(T::format).has_tensor_scale;
  static_assert(has_tensor_scale || ExactDecoder<T::format>::left_out == 1);

  float scale_[2] = {};
  float bias_[2] = {};
};

/// Where element `k` of a token lies among packed bfloat16 values. This is the order of
/// pack_activations.cu, in which word t of a 16-byte unit holds elements i and i + 4 of an octet in
/// run t.
__device__ inline int64_t packed_place(uint32_t k, int token, int tokens) {
  const uint32_t unit = (k % run_size / octet_size * 4) + (k % 4);
  const uint32_t panel = (k / chunk_size * 2) + (unit / 8);
  const uint32_t in_unit = (k % chunk_size / run_size * 2) + (k / 4 % 2);
  return (((int64_t{panel} * tokens) + token) * (panel_bytes / 2)) + (unit % 8 * 8) + in_unit;
}

/// As `with_store`, but `store` takes the sums of gate and up, and writes their activation. The
/// next product reads whole chunks, so the rest of the last chunk is filled with zeros.
template <class Body>
__device__ void with_activation(const HopperArgs& args, int row, int token, int tokens_left,
                                Body body) {
  if (row / chunk_size * chunk_size >= args.n) return;
  BFloat16* first =
      static_cast<BFloat16*>(args.result.data) + packed_place(row, token, args.tokens);
  const auto hidden = [&](float gate, float up) {
    const auto sigmoid = [](float slope) { return approximate_reciprocal(1 + expf(-slope)); };
    const float value = apply_gate_with(args.activation, gate, up, sigmoid).hidden;
    return round_to<BFloat16>(row < args.n ? value : 0.0F);
  };
  body([&](int i, float4 sums) {
    if (8 * i >= tokens_left) return;
    const BFloat16 values[2] = {hidden(sums.x, sums.z), hidden(sums.y, sums.w)};
    first[8 * i * (panel_bytes / 2)] = values[0];
    if ((8 * i) + 1 < tokens_left) first[((8 * i) + 1) * (panel_bytes / 2)] = values[1];
  });
}

/// Calls `body(store)`, with the `store` that suits the product. See `with_store`.
template <class T, class Body>
__device__ void with_output(const HopperArgs& args, const Work& work, const Fragment<T>& fragment,
                            Body body) {
  const int row = fragment.row_in_matrix(work, 0);
  const int token = work.token + (2 * fragment.quad_lane);
  const int tokens_left = work.tokens - (2 * fragment.quad_lane);
  if (fragment.is_gated) {
    with_activation(args, row, token, tokens_left, body);
  } else {
    with_store(args.result, {token, row, row < args.n ? tokens_left : 0, row + 1 < args.n}, body);
  }
}

}  // namespace tilewright::mx::on_cuda::hopper
