// Packs activations as bfloat16 terms, for the engines that multiply in that type.
#pragma once

#include "ops/mx/format/cpu/decode.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Returns the leading eight significant bits of `rest`, and subtracts them from it. An infinity
/// goes whole into the first term, and a NaN goes into every term.
TILEWRIGHT_INLINE F32 take_term(F32& rest) {
  const F32 term = as<F32>(as<U32>(rest) & 0xffff0000);
  rest = term == rest ? F32{} : rest - term;
  return term;
}

/// Packs each step as one vector for each term, in the order of `Slots`. The last term is rounded,
/// which changes only values that have more bits than the terms hold.
template <class Slots, int terms>
[[gnu::flatten]] void pack_terms(const float* values, int64_t steps, mx::Word* words) {
  const auto in_slots = []<int... slot>(U16 bits, std::integer_sequence<int, slot...>) {
    return __builtin_shufflevector(bits, bits, Slots::element_in(slot)...);
  };
  // A NaN must have a high bit set, or it would become an Inf when it loses its low ones.
  const auto quieted = [](F32 x) {
    return (as<I32>(x) & INT32_MAX) > 0x7f800000 ? splat(__builtin_nanf("")) : x;
  };
  for (int64_t step = 0; step < steps; ++step, values += decode_step) {
    const Pack given = load<Order::natural>(values);
    Pack rest{quieted(given.low), quieted(given.high)};
    TILEWRIGHT_UNROLL
    for (int term = 1; term <= terms; ++term, words += lanes) {
      const Pack own = term < terms ? Pack{take_term(rest.low), take_term(rest.high)} : rest;
      store_vector(words, in_slots(round_to_bfloats<Order::natural>(own),
                                   std::make_integer_sequence<int, pack_size>{}));
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
