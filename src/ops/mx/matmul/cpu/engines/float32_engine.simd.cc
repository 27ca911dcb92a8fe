// The engine of float32 vectors. It is exact, and takes every product that no other engine takes.
#include "ops/mx/matmul/cpu/engines/e4m3_shortcut.h"
#include "ops/mx/matmul/cpu/engines/float_arithmetic.h"

#ifdef TILEWRIGHT_HAS_HALF_LOOKUP
#include "ops/mx/matmul/cpu/engines/float16_shortcut.h"
#endif

namespace tilewright::mx::on_cpu {

struct Float32Engine;

namespace {

using namespace simd;

/// The `Words` of float_arithmetic.h for float32.
struct Float32Words {
  template <MXFormat format>
  using Decoder = Float32Decoder<format>;
  static constexpr int64_t step_words = decode_step;

  template <MXFormat format>
  static constexpr auto decode_panels = decode_float32_panels<format>;
  template <MXFormat format>
  using PanelOrder = Decoder<format>;

  template <class Slots>
  static void pack(const float* values, int64_t steps, Word* words) {
    for (int64_t step = 0; step < steps; ++step, values += decode_step, words += step_words) {
      float own[decode_step];
      TILEWRIGHT_UNROLL
      for (int slot = 0; slot < decode_step; ++slot) own[slot] = values[Slots::element_in(slot)];
      __builtin_memcpy(words, own, sizeof own);
    }
  }

  TILEWRIGHT_INLINE static F32 add(F32 a, F32 b, F32 sum) { return fma(a, b, sum); }
  TILEWRIGHT_INLINE static F32 add(const Word& a, F32 b, F32 sum) {
    return fma(as<F32>(U32{} + a), b, sum);
  }
};

template <MXFormat format>
auto few_rows_arithmetic() {
  using Plain = FloatArithmetic<Float32Words, format>;
#ifdef TILEWRIGHT_HAS_HALF_LOOKUP
  if constexpr (suits_float16_shortcut(format)) {
    return WithFloat16Shortcut<Plain>{};
  } else
#endif
  {
    return std::conditional_t<suits_e4m3_shortcut(format), WithE4m3Shortcut<Plain>, Plain>{};
  }
}

/// Whether the loop for few rows beats the blocked loop. The former decodes the weights again for
/// every few tokens, which costs more with 8-bit weights. The latter computes whole vectors of
/// tokens, so it does best when the tokens nearly fill a panel.
constexpr bool has_few_rows(const ProductKind& kind) {
  const int64_t m = kind.shape.m;
  const int64_t spare = panel_tokens - m;
  const bool nearly_fills_a_panel = m > 12 && spare >= 0 && spare < panel_tokens / 4;
  return m <= (describe(kind.weights).bits() == 4 ? 20 : 12) && !nearly_fills_a_panel;
}

std::optional<Engine> make_offer(const ProductKind& kind, const cpu::Machine& /*machine*/) {
  return with_format(kind.weights, [&]<MXFormat format>() {
    if (kind.direction == Direction::backward)
      return backward_engine<Float32Words, format>("float32, backward", kind.shape);
    if (has_few_rows(kind))
      return few_rows_engine<decltype(few_rows_arithmetic<format>())>("float32, few rows",
                                                                      kind.shape);
    return blocked_engine<FloatArithmetic<Float32Words, format>>("float32, blocked");
  });
}

constexpr Offer<Float32Engine> offer{make_offer};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::offer);
