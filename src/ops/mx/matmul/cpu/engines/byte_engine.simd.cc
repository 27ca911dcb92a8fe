// The engine of `Precision::fast`, which multiplies 4-bit weights and rounded activations as bytes.
#include "cpu/simd/simd.h"
#include "ops/mx/matmul/cpu/engine.h"

#ifdef TILEWRIGHT_HAS_BYTES
#include "ops/mx/matmul/cpu/engines/byte_arithmetic.h"
#endif

namespace tilewright::mx::on_cpu {

struct ByteEngine;

namespace {

#ifdef TILEWRIGHT_HAS_BYTES

using namespace simd;

std::optional<Engine> make_offer(const ProductKind& kind, const cpu::Machine& /*machine*/) {
  if (!kind.may_round() || kind.direction != Direction::forward || !runs_dot_bytes())
    return std::nullopt;
  return with_format(kind.weights, [&]<MXFormat format>() -> std::optional<Engine> {
    if constexpr (has_element(format, formats::e2m1)) {
      // Decoding a panel is cheap here, so blocking pays once the tokens overfill one vector.
      if (kind.shape.m <= lanes + 2) {
        return few_rows_engine<FewRowsByteArithmetic<format>>("bytes, few rows", kind.shape);
      }
      return blocked_engine<BlockedByteArithmetic<format>>("bytes, blocked");
    }
    return std::nullopt;
  });
}

constexpr Offer<ByteEngine> offer{make_offer};

#else

constexpr Offer<ByteEngine> offer;

#endif

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::offer);
