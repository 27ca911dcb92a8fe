#include "ops/mhc/cpu/kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::mhc {
namespace {

using namespace simd;

/// One token's inputs, from some column on.
template <class T>
struct Token {
  int64_t streams;
  const T* x;
  int64_t x_stride;
  const float* h_res;
  const T* h_out;
  const float* h_post;
  int64_t x_ahead;  ///< Bytes to the next strip.
  int64_t h_out_ahead;
};

TILEWRIGHT_INLINE Pack coefficient(const float* at) { return splat_pack(load_vector<float>(at)); }

/// Output streams first .. first + outputs - 1, so that each input is unpacked once for all of
/// them.
template <int outputs, int fixed_streams = 0, class T>
[[gnu::flatten, gnu::noinline]] void mix(Token<T> token, int64_t first, int64_t width, T* out,
                                         int64_t out_stride) {
  const int64_t streams = fixed_streams > 0 ? fixed_streams : token.streams;
  for_each_pack({0, width}, [&](int64_t at, auto count) {
    Pack sums[outputs];
    const Pack h_out = load<Order::any>(token.h_out + at, count);
    prefetch_pack(token.h_out + at, token.h_out_ahead);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < outputs; ++i) sums[i] = coefficient(token.h_post + first + i) * h_out;
    for (int64_t j = 0; j < streams; ++j) {
      const Pack x = load<Order::any>(token.x + (j * token.x_stride) + at, count);
      prefetch_pack(token.x + (j * token.x_stride) + at, token.x_ahead);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < outputs; ++i) {
        sums[i] = fma(coefficient(token.h_res + (j * streams) + first + i), x, sums[i]);
      }
    }
    TILEWRIGHT_UNROLL
    for (int i = 0; i < outputs; ++i) {
      store<Order::any>(out + ((first + i) * out_stride) + at, sums[i], count);
    }
  });
}

template <class T>
void mix_all(const Token<T>& token, int64_t width, T* out, int64_t out_stride) {
  if (token.streams == 4) return mix<4, 4>(token, 0, width, out, out_stride);
  for (int64_t first = 0; first < token.streams; first += 4) {
    switch (token.streams - first) {
      case 1: mix<1>(token, first, width, out, out_stride); break;
      case 2: mix<2>(token, first, width, out, out_stride); break;
      case 3: mix<3>(token, first, width, out, out_stride); break;
      default: mix<4>(token, first, width, out, out_stride);
    }
  }
}

// Not a product with the identity, whose zeros would spread a NaN to the other streams.
template <class T>
[[gnu::flatten]] void add_to_streams(Token<T> token, int64_t width, T* out, int64_t out_stride,
                                     bool streaming) {
  for (int64_t i = 0; i < token.streams; ++i) {
    const Pack h_post = coefficient(token.h_post + i);
    const T* x = token.x + (i * token.x_stride);
    write_row<Order::any>(out + (i * out_stride), width, streaming, [&](int64_t at, auto count) {
      return (h_post * load<Order::any>(token.h_out + at, count)) + load<Order::any>(x + at, count);
    });
  }
}

template <class T>
void post(const Operands& operands, Tile tile, void* buffer) {
  for (int64_t t = tile.rows.begin; t < tile.rows.end; ++t) {
    const auto token_from = [&](int64_t col) {
      const auto ahead = [&](const Rows& rows) {
        const bool last = col + operands.strip >= tile.cols.end;
        return last ? rows.offsets().stride() - (col * bytes_of<T>) : operands.strip * bytes_of<T>;
      };
      return Token<T>{operands.streams,
                      operands.x.at<T>(t) + col,
                      operands.x_stride,
                      operands.identity ? nullptr : operands.h_res.at<float>(t),
                      operands.h_out.at<T>(t) + col,
                      operands.h_post.at<float>(t),
                      ahead(operands.x),
                      ahead(operands.h_out)};
    };
    T* out = operands.out.at<T>(t);
    if (operands.identity) {
      add_to_streams(token_from(tile.cols.begin), tile.cols.size(), out + tile.cols.begin,
                     operands.out_stride, operands.streaming);
      continue;
    }

    // Results wait in a small buffer and leave one stream at a time. That makes `out = x` safe for
    // any n, and interleaved streaming stores run up to five times slower at power-of-two strides.
    T* staged = static_cast<T*>(buffer);
    for (int64_t col = tile.cols.begin; col < tile.cols.end; col += operands.strip) {
      const int64_t width = min(operands.strip, tile.cols.end - col);
      mix_all(token_from(col), width, staged, operands.strip);
      for (int64_t i = 0; i < operands.streams; ++i) {
        copy_row(out + (i * operands.out_stride) + col, staged + (i * operands.strip), width,
                 operands.streaming);
      }
    }
  }
}

constexpr Kernels kernels{.post = TILEWRIGHT_BY_FLOAT_TYPE(post)};

}  // namespace
}  // namespace tilewright::mhc

TILEWRIGHT_EXPORT_KERNELS(mhc::kernels);
