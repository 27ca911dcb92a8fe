// mhc_pre_backward's two products on vectors, one panel of tokens at a time: (f * dm) * weight for
// the gradient of the streams, and transpose(f * dm) * x for the gradient of the weight.
#include "ops/mhc/pre/cpu/pre_backward_kernels.h"

#include "ops/mhc/pre/cpu/stream_gradient.h"
#include "ops/mhc/pre/cpu/wide_dot.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

constexpr int tile_rows = registers >= 32 ? 12 : 6;
static_assert(panel_multiple % tile_rows == 0 && panel_tokens % tile_rows == 0);

/// c [rows, width] = a [rows, depth] * b [depth, width], in whole register tiles.
struct Product {
  const float* a;
  int64_t a_stride;  ///< From one token to the next.
  const float* b;
  float* c;
  int64_t stride;  ///< From one row to the next, in both b and c.
  int64_t rows;
  int64_t depth;
  int64_t width;

  int64_t tiles() const { return ceil_div(rows, tile_rows) * ceil_div(width, pack_size); }
};

/// With `over_tokens`, the sum runs over tokens: `a` is read transposed, and the product is added
/// to `c`. Otherwise the product replaces `c`.
template <bool over_tokens>
[[gnu::noinline]] void multiply(const Product& original, RowFetcher& fetcher) {
  const Product product = original;  // a copy that the stores cannot alias
  const int64_t row_step = over_tokens ? 1 : product.a_stride;
  const int64_t depth_step = over_tokens ? product.a_stride : 1;
  for (int64_t col = 0; col < product.width; col += pack_size) {
    for (int64_t row = 0; row < product.rows; row += tile_rows) {
      fetcher.step();
      Pack tile[tile_rows] = {};
      const float* a = product.a + (row * row_step);
      const float* b = product.b + col;
      for (int64_t k = 0; k < product.depth; ++k) {
        const Pack factor = load<Order::natural>(b + (k * product.stride));
        TILEWRIGHT_UNROLL
        for (int i = 0; i < tile_rows; ++i) {
          tile[i] = fma(splat_pack(a[(i * row_step) + (k * depth_step)]), factor, tile[i]);
        }
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < tile_rows; ++i) {
        float* c = product.c + ((row + i) * product.stride) + col;
        store<Order::natural>(c, over_tokens ? load<Order::natural>(c) + tile[i] : tile[i]);
      }
    }
  }
}

/// Converts a row to float32. `to` must have room for whole packs.
template <class T>
TILEWRIGHT_INLINE void widen_row(const T* from, int64_t width, float* to) {
  for_each_pack({0, width}, [&](int64_t at, auto count) {
    store<Order::natural>(to + at, load<Order::natural>(from + at, count));
  });
}

template <class T>
void spread(const PreBackwardOperands& operands, PreBackwardUnit unit, float* buffer) {
  const int64_t mixes = operands.shape.mixes;
  const int64_t padded_mixes = operands.plan.padded_mixes;
  const int64_t stride = operands.plan.tile_stride();
  const int64_t width = unit.tile.cols.size();
  const int64_t end = unit.tile.rows.end;
  const bool wants_weight = unit.out_weight != nullptr;
  float* weight = buffer;
  float* weight_gradient = weight + (padded_mixes * stride);
  float* x = weight_gradient + (padded_mixes * stride);
  float* projected = x + (panel_tokens * stride);

  const int64_t flat_col = (unit.stream * operands.shape.width) + unit.tile.cols.begin;
  for (int64_t r = 0; r < mixes; ++r) {
    widen_row(operands.weight + (r * operands.weight_stride) + flat_col, width,
              weight + (r * stride));
  }
  if (wants_weight) __builtin_memset(weight_gradient, 0, padded_mixes * stride * sizeof(float));

  for (int64_t first = unit.tile.rows.begin; first < end; first += panel_tokens) {
    const int64_t tokens = min(panel_tokens, end - first);
    const float* a = operands.mix_gradients + (first * padded_mixes);
    const Product for_x{a, padded_mixes, weight, projected, stride, tokens, mixes, width};
    const Product for_weight{a, padded_mixes, x, weight_gradient, stride, mixes, tokens, width};

    RowFetcher fetcher = fetch_tokens<T, panel_tokens>(operands, unit, first + tokens);
    fetcher.pace(for_x.tiles() + (wants_weight ? for_weight.tiles() : 0));

    multiply<false>(for_x, fetcher);
    for (int64_t t = 0; t < tokens; ++t) {
      const TokenSlices<T> slices(operands, unit, first + t);
      if (wants_weight) widen_row(slices.x, width, x + (t * stride));
      write_stream_gradient(slices, operands.terms[first + t], unit.stream,
                            projected + (t * stride), width, operands.streaming);
    }
    if (wants_weight) multiply<true>(for_weight, fetcher);
  }

  for (int64_t r = 0; wants_weight && r < mixes; ++r) {
    copy_row(unit.out_weight + (r * unit.out_weight_stride) + flat_col,
             weight_gradient + (r * stride), width, /*streaming=*/false);
  }
}

template <class T>
void wide_dots(const Streams& streams, const void* other, double* out) {
  for (int64_t j = 0; j < streams.count; ++j) {
    const T* x = static_cast<const T*>(streams.first) + (j * streams.stride);
    out[j] = wide_dot(x, static_cast<const T*>(other), streams.width);
  }
}

constexpr PreBackwardKernels pre_backward_kernels{.spread = TILEWRIGHT_BY_FLOAT_TYPE(spread),
                                                  .wide_dots = TILEWRIGHT_BY_FLOAT_TYPE(wide_dots)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::pre_backward_kernels);
