// Microscaling (MX) tensors, whose blocks of 4-bit or 8-bit elements each share a scale:
// conversions, matrix products and mixture-of-experts blocks.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

enum class MXFormat : std::uint8_t {
  e4m3,   ///< MXFP8 of OCP Microscaling: every 32 elements share a power-of-two scale.
  e5m2,   ///< The other kind of MXFP8.
  e2m1,   ///< MXFP4, with the same blocks and scales.
  nvfp4,  ///< e2m1 elements, an e4m3 scale for every 16, and a float32 tensor scale.
};

/// How a block's scale follows from its largest magnitude; docs/operators.md has the table.
enum class ScaleRounding : std::uint8_t { floor, ceil, rceil, even };

/// `fast` may round the activations of a product with 4-bit weights, and never changes a weight. On
/// a CPU an activation moves by at most 1/254 of the largest in its block. In relative norm, that
/// keeps a product within 1e-2 on Gaussian data, and within 5e-2 on every layer of GPT-2 and
/// SmolLM2-135M, whose activations have outliers. docs/operators.md has the figures.
enum class Precision : std::uint8_t { exact, fast };

/// A [..., K] tensor in which each block of elements along K shares a scale.
template <class Void>
struct BasicMXTensor {
  /// Bytes, [..., K]; for e2m1 and nvfp4 [..., ceil(K / 2)], with even k in the low nibble.
  BasicTensorView<Void> data;

  /// Bytes, [..., ceil(K / 32) or more]. s means 2^(s - 127), and 255 means NaN.
  /// For nvfp4 they are e4m3 numbers, [..., K / 16 or more], and K is a multiple of 16.
  BasicTensorView<Void> scale;

  MXFormat format = MXFormat::e2m1;

  /// K, which defaults to the number of elements that a row of `data` holds. An e2m1 tensor with an
  /// odd K must state it.
  std::optional<std::int64_t> k = std::nullopt;

  /// A factor on every value, which nvfp4 must have and no other format may. It is float32, and is
  /// broadcast against the rows [..., N].
  std::optional<BasicTensorView<Void>> tensor_scale = std::nullopt;

  /// A mutable tensor converts to a read-only one.
  template <std::same_as<const void> Const>
  operator BasicMXTensor<Const>() const {
    return {data, scale, format, k, tensor_scale};
  }
};

using MXTensor = BasicMXTensor<const void>;
using MutableMXTensor = BasicMXTensor<void>;

/// Quantises `x` [..., K] (float32, float16 or bfloat16) to `out.format`. Elements round to nearest
/// even and saturate. A block with NaN or Inf gets a NaN scale and zero codes. Spare scale bytes
/// are left alone.
///
/// For nvfp4, `out.tensor_scale` gets a number for each matrix: it is [..., 1] for `x` [..., N, K],
/// and [] for a vector. The bytes are those of compressed-tensors, and `scale_rounding` must be
/// left at its default.
void mx_quantize(const TensorView& x, const MutableMXTensor& out,
                 ScaleRounding scale_rounding = ScaleRounding::floor, const Context& context = {});

/// Writes the values of `t` to `out` [..., K] (float32, float16 or bfloat16). A value is its
/// element times its block's scale, times any tensor scale, rounded once to float32 and then to
/// that dtype.
void mx_dequantize(const MXTensor& t, const MutableTensorView& out, const Context& context = {});

struct MatmulOptions {
  /// [N], or [E, N] for a grouped product; float32, float16 or bfloat16.
  std::optional<TensorView> bias = std::nullopt;
  Precision precision = Precision::exact;
};

/// out[..., n] = sum over k of a[..., k] * b[n, k], plus bias[n], as if both were dequantised to
/// float32. `b` [N, K] is read as stored. `out` is float32, float16 or bfloat16. A tensor scale
/// multiplies the finished sum, which must itself fit in float32.
void mx_matmul(const MXTensor& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options = {}, const Context& context = {});

/// The same for plain activations (float32, float16 or bfloat16), which are used as they are.
void mx_matmul(const TensorView& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options = {}, const Context& context = {});

/// Each gradient is float32, float16 or bfloat16, and is computed only if it is given.
struct MatmulGradients {
  std::optional<MutableTensorView> a = std::nullopt;     ///< [..., K]
  std::optional<MutableTensorView> bias = std::nullopt;  ///< [N], or [E, N]
};

/// The backward pass of mx_matmul, where `grad` [..., N] is the gradient of its result:
///
///     out.a[..., k] = sum over n of grad[..., n] * b[n, k]
///     out.bias[n] = sum of grad[..., n]
void mx_matmul_backward(const TensorView& grad, const MXTensor& b, const MatmulGradients& out,
                        const Context& context = {});

/// mx_matmul with a matrix for each group of rows: rows offsets[e] to offsets[e + 1] - 1 of `a` [M,
/// K] are multiplied by b[e] of `b` [E, N, K]. Rows of `out` [M, N] that are in no group become
/// zero.
///
/// `offsets` [E + 1] is int32 or int64, never decreases, and lies in [0, M]. Any other value is an
/// IndexError, which a GPU reports after the call has returned (see `synchronize`).
void mx_grouped_matmul(const MXTensor& a, const MXTensor& b, const TensorView& offsets,
                       const MutableTensorView& out, const MatmulOptions& options = {},
                       const Context& context = {});

/// The same for plain activations.
void mx_grouped_matmul(const TensorView& a, const MXTensor& b, const TensorView& offsets,
                       const MutableTensorView& out, const MatmulOptions& options = {},
                       const Context& context = {});

/// mx_matmul_backward for each group of the rows of `grad` [M, N]. The gradient is zero for a row
/// in no group, and for the bias of a group without rows.
void mx_grouped_matmul_backward(const TensorView& grad, const MXTensor& b,
                                const TensorView& offsets, const MatmulGradients& out,
                                const Context& context = {});

/// What an expert makes of its first two products:
///
///     g = min(gate, limit),  u = clamp(up, -limit, limit)
///     hidden = g * sigmoid(alpha * g) * (u + up_offset)
///
/// The defaults give SwiGLU. gpt-oss has {1.702, 7, 1}, and DeepSeek-V4 {1, 10, 0}.
struct GatedActivation {
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

/// The experts of one layer, or one device's share of them. Biases are float32, float16 or
/// bfloat16.
struct MXExperts {
  MXTensor gate;  ///< [E, I, H]
  MXTensor up;    ///< [E, I, H], in the format of `gate`. Their rows may interleave.
  MXTensor down;  ///< [E, H, I]

  std::optional<TensorView> gate_bias = std::nullopt;  ///< [E, I]
  std::optional<TensorView> up_bias = std::nullopt;    ///< [E, I]
  std::optional<TensorView> down_bias = std::nullopt;  ///< [E, H]

  GatedActivation activation = {};

  /// This device holds experts `first_expert` to `first_expert` + E - 1, out of `total_experts`,
  /// which defaults to E.
  std::int64_t first_expert = 0;
  std::optional<std::int64_t> total_experts = std::nullopt;
};

/// A mixture-of-experts block. Slot s sends token t of `x` [..., H] to expert e = index[t, s]:
///
///     hidden = activation(gate[e] x[t] + gate_bias[e], up[e] x[t] + up_bias[e])
///     out[t] = sum over s, in order, of weight[t, s] * (down[e] hidden + down_bias[e])
///
/// `index` (int32 or int64) and `weight` are [..., slots], and `out` is [..., H]. `hidden` may be
/// rounded to the dtype of `x`. An expert that is held elsewhere adds nothing. An index outside [0,
/// total_experts) is an IndexError, which a GPU reports after the call has returned (see
/// `synchronize`).
void mx_experts(const TensorView& x, const TensorView& index, const TensorView& weight,
                const MXExperts& experts, const MutableTensorView& out,
                Precision precision = Precision::exact, const Context& context = {});

/// Each gradient is float32, float16 or bfloat16, and is computed only if it is given.
struct ExpertGradients {
  std::optional<MutableTensorView> x = std::nullopt;       ///< [..., H]
  std::optional<MutableTensorView> weight = std::nullopt;  ///< [..., slots]
};

/// The backward pass of mx_experts, where `grad` [..., H] is the gradient of its result. It
/// computes the first two products again. A value exactly at the limit passes its gradient on.
void mx_experts_backward(const TensorView& grad, const TensorView& x, const TensorView& index,
                         const TensorView& weight, const MXExperts& experts,
                         const ExpertGradients& out, const Context& context = {});

}  // namespace tilewright
