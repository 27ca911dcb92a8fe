// The engine of AVX-512 BF16, which multiplies pairs of bfloat16. It takes only activations that
// are exact in that type: bfloat16, MXFP8 and MXFP4. It has twice the rate of float32 on AMD's
// cores but gains nothing on Intel's, so it asks `fast_bfloat16_dot` first.
#include "cpu/simd/simd.h"
#include "ops/mx/matmul/cpu/engine.h"

#ifdef TILEWRIGHT_HAS_BF16_DOT
#include "ops/mx/matmul/cpu/engines/bfloat16_terms.h"
#include "ops/mx/matmul/cpu/engines/float_arithmetic.h"
#include "ops/mx/matmul/cpu/loops/transposed_panels.h"
#endif

namespace tilewright::mx::on_cpu {

struct BFloat16Engine;

namespace {

#ifdef TILEWRIGHT_HAS_BF16_DOT

using namespace simd;

/// The `Words` of float_arithmetic.h for bfloat16. Each lane of an F32 here holds two values.
struct BFloat16Words {
  template <MXFormat format>
  using Decoder = BFloat16Decoder<format>;
  static constexpr int64_t step_words = decode_step / 2;

  template <MXFormat format>
  static constexpr auto decode_panels = decode_bfloat16_panels<format>;
  template <MXFormat format>
  using PanelOrder = NaturalOrder;

  template <class Slots>
  static constexpr auto pack = pack_terms<Slots, 1>;

  TILEWRIGHT_INLINE static F32 add(F32 a, F32 b, F32 sum) {
    return dot_pairs(as<U32>(a), as<U32>(b), sum);
  }
  TILEWRIGHT_INLINE static F32 add(const Word& a, F32 b, F32 sum) {
    return dot_pairs(a, as<U32>(b), sum);
  }
};

template <MXFormat format>
Engine many_rows_engine() {
  return {.geometry = {.name = "bfloat16, many rows",
                       .max_rows = 264,
                       .max_cols = 256,
                       .max_depth = transposed_depth,
                       .row_granule = micro_rows,
                       .col_granule = pack_size,
                       .step = decode_step,
                       .step_words = BFloat16Words::step_words,
                       .decoded_bytes = 2,
                       .packs_plain_bfloat16 = true},
          .pack = BFloat16Words::pack<NaturalOrder>,
          .multiply = [](const TileProduct& product) {
            decode_transposed_panels<format>(product.weights, product.decoded);
            multiply_panels<BFloat16Words>(product, product.weights.length, product.weights.rows);
          }};
}

std::optional<Engine> make_offer(const ProductKind& kind, const cpu::Machine& machine) {
  if (kind.terms != 1 || !machine.tuning.fast_bfloat16_dot) return std::nullopt;
  return with_format(kind.weights, [&]<MXFormat format>() {
    using Arithmetic = FloatArithmetic<BFloat16Words, format>;
    if (kind.direction == Direction::backward)
      return backward_engine<BFloat16Words, format>("bfloat16, backward", kind.shape);
    // A small matrix is multiplied too soon to repay the other loops' packing of the activations.
    const auto [m, n, k] = kind.shape;
    const bool is_small = n <= (1 << 20) / std::max<int64_t>(k, 1);
    if (m > 20 || (m >= 10 && is_small)) return many_rows_engine<format>();
    // The blocked loop computes whole vectors of tokens, so it is best when they nearly fill one.
    if (m >= 12 && m <= lanes) return blocked_engine<Arithmetic>("bfloat16, blocked");
    return few_rows_engine<Arithmetic>("bfloat16, few rows", kind.shape);
  });
}

constexpr Offer<BFloat16Engine> offer{make_offer};

#else

constexpr Offer<BFloat16Engine> offer;

#endif

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::offer);
