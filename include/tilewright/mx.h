#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The element types of OCP Microscaling: two kinds of MXFP8, and MXFP4.
enum class MXFormat : std::uint8_t { e4m3, e5m2, e2m1 };

/// How a block's scale follows from its largest magnitude; docs/operators.md has the table.
enum class ScaleRounding : std::uint8_t { floor, ceil, rceil, even };

/// `fast` allows narrower arithmetic where a device has it, within 1e-2 in relative norm.
enum class Precision : std::uint8_t { exact, fast };

/// A [..., K] tensor in which every 32 elements along K share a power-of-two scale.
template <class Void>
struct BasicMXTensor {
  /// Bytes, [..., K]; for e2m1 [..., ceil(K / 2)], with even k in the low nibble.
  BasicTensorView<Void> data;

  /// Bytes, [..., ceil(K / 32) or more]. s means 2^(s - 127), and 255 means NaN.
  BasicTensorView<Void> scale;

  MXFormat format = MXFormat::e2m1;

  /// K, which defaults to all that a row of `data` holds. An odd e2m1 row must state it.
  std::optional<std::int64_t> k = std::nullopt;

  /// An output can be read, too.
  template <std::same_as<const void> Const>
  operator BasicMXTensor<Const>() const {
    return {data, scale, format, k};
  }
};

using MXTensor = BasicMXTensor<const void>;
using MutableMXTensor = BasicMXTensor<void>;

/// Quantises `x` [..., K] (float32, float16 or bfloat16) to `out.format`. Elements round to nearest
/// even and saturate. A block with NaN or Inf gets scale 255. Spare scale bytes are left alone.
void mx_quantize(const TensorView& x, const MutableMXTensor& out,
                 ScaleRounding scale_rounding = ScaleRounding::floor, const Context& context = {});

/// Writes the values of `t` to `out` [..., K] (float32, float16 or bfloat16).
void mx_dequantize(const MXTensor& t, const MutableTensorView& out, const Context& context = {});

struct MatmulOptions {
  /// [N]; float32, float16 or bfloat16.
  std::optional<TensorView> bias = std::nullopt;
  Precision precision = Precision::exact;
};

/// out[..., n] = sum over k of a[..., k] * b[n, k], plus bias[n], as if both were dequantised to
/// float32. `b` [N, K] is read as stored. `out` is float32, float16 or bfloat16.
void mx_matmul(const MXTensor& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options = {}, const Context& context = {});

/// The same for plain activations (float32, float16 or bfloat16), which are used as they are.
void mx_matmul(const TensorView& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options = {}, const Context& context = {});

/// Each is float32, float16 or bfloat16, and is computed only if it is given.
struct MatmulGradients {
  std::optional<MutableTensorView> a = std::nullopt;     ///< [..., K]
  std::optional<MutableTensorView> bias = std::nullopt;  ///< [N]
};

/// The backward pass of mx_matmul, where `grad` [..., N] is the gradient of its result:
///
///     out.a[..., k] = sum over n of grad[..., n] * b[n, k]
///     out.bias[n] = sum of grad[..., n]
void mx_matmul_backward(const TensorView& grad, const MXTensor& b, const MatmulGradients& out,
                        const Context& context = {});

}  // namespace tilewright
