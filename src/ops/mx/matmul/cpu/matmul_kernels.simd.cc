#include "ops/mx/matmul/cpu/matmul_kernels.h"

#include "ops/mx/matmul/cpu/blocked.h"
#include "ops/mx/matmul/cpu/few_rows.h"
#include "ops/mx/matmul/cpu/float_engine.h"

#ifdef TILEWRIGHT_HAS_BYTES
#include "ops/mx/matmul/cpu/byte_engines.h"
#endif

#ifdef TILEWRIGHT_HAS_HALF_LOOKUP
#include "ops/mx/matmul/cpu/half_engine.h"
#endif

namespace tilewright::mx {
namespace {

using namespace simd;

template <class Engine>
[[gnu::flatten]] void pack(const float* values, int64_t count, Word* words, int64_t stride) {
  for (int64_t at = 0; at < count; at += Engine::step, words += Engine::step_words * stride) {
    Engine::pack(values + at, words, stride);
  }
}

template <class Few, class Blocked = Few>
constexpr Multiplier multiplier_with{
    .format = Few::format,
    .takes_bfloat16 = Blocked::step == 2 * Blocked::step_words,
    .few_rows = {Few::step, Few::step_words, pack<Few>, multiply_few_rows<Few>},
    .blocked = {Blocked::step, Blocked::step_words, pack<Blocked>, multiply_blocked<Blocked>},
};

const Multiplier& multiplier(MXFormat weights, [[maybe_unused]] bool a_fits_bfloat16,
                             [[maybe_unused]] Precision precision) {
#ifdef TILEWRIGHT_HAS_BYTES
  if (precision == Precision::fast && weights == MXFormat::e2m1 && runs_dot_bytes()) {
    return multiplier_with<FewRowsByteEngine, BlockedByteEngine>;
  }
#endif
  return with_format(weights, [&]<MXFormat format>() -> const Multiplier& {
#ifdef TILEWRIGHT_HAS_BF16_DOT
    if (a_fits_bfloat16) return multiplier_with<FloatEngine<BFloat16Words<format>>>;
#endif
#ifdef TILEWRIGHT_HAS_HALF_LOOKUP
    return multiplier_with<std::conditional_t<format == MXFormat::e2m1, HalfEngine,
                                              FloatEngine<Float32Words<format>>>>;
#else
    return multiplier_with<FloatEngine<Float32Words<format>>>;
#endif
  });
}

template <class T>
[[gnu::flatten]] void widen_row(const PlainRow& in, float* out) {
  for_each_pack({0, in.length}, [&](int64_t at, auto count) {
    store<Order::natural>(
        out + at, load<Order::natural>(static_cast<const T*>(in.values) + at, count), count);
  });
}

template <class T>
[[gnu::flatten]] void store_row(const FloatRow& out, const float* sums, int64_t stride,
                                const float* bias) {
  for_each_pack({0, out.length}, [&](int64_t at, auto count) {
    float gathered[pack_size] = {};
    for (int64_t i = 0; i < count_of(count); ++i) gathered[i] = sums[(at + i) * stride];
    Pack values = load<Order::natural>(gathered);
    if (bias != nullptr) values = values + load<Order::natural>(bias + at, count);
    store<Order::natural>(static_cast<T*>(out.values) + at, values, count);
  });
}

constexpr MatmulKernels matmul_kernels{
    .panel_tokens = panel_tokens,
    .multiplier = multiplier,
    .widen = TILEWRIGHT_BY_FLOAT_TYPE(widen_row),
    .store = TILEWRIGHT_BY_FLOAT_TYPE(store_row),
};

}  // namespace
}  // namespace tilewright::mx

TILEWRIGHT_EXPORT_KERNELS(mx::matmul_kernels);
