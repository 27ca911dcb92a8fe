#include "ops/mx/cpu/matmul_kernels.h"

#include "ops/mx/cpu/blocked.h"
#include "ops/mx/cpu/few_rows.h"

namespace tilewright::mx {
namespace {

using namespace simd;

template <class Engine>
constexpr Multiplier multiplier_with = [] {
  Multiplier result{.format = Engine::format,
                    .block_words = Engine::block_vectors * lanes,
                    .order = {},
                    .few_rows = multiply_few_rows<Engine>,
                    .blocked = multiply_blocked<Engine>};
  for (std::size_t slot = 0; slot < block_size; ++slot) {
    result.order[slot] = static_cast<std::uint8_t>(Engine::element_in(static_cast<int>(slot)));
  }
  return result;
}();

const Multiplier& multiplier(MXFormat weights, [[maybe_unused]] bool a_fits_bfloat16) {
  return with_format(weights, [&]<MXFormat format>() -> const Multiplier& {
#ifdef TILEWRIGHT_HAS_BF16_DOT
    if (a_fits_bfloat16) return multiplier_with<BFloat16Engine<format>>;
#endif
    return multiplier_with<Float32Engine<format>>;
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
