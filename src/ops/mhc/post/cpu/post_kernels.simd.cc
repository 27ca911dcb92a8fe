// The CPU kernel of mhc_post.
//
// Streaming stores are slow if they take turns between rows, unless each store fills a cache line,
// as with AVX-512. With narrower vectors, or more than four streams, the kernel therefore collects
// a *strip* of about 1 KiB of each stream in a buffer, and writes that out while it computes the
// next strip. Up to four streams skip the buffer if their stores are plain or fill a line.
#include "ops/mhc/post/cpu/post_kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::mhc::on_cpu {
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

/// Computes `outputs` streams from `first` on together, so that each input is unpacked once for all
/// of them.
template <int outputs, int fixed_streams = 0, class T>
[[gnu::flatten, gnu::noinline]] void mix(const Token<T>& inputs, int64_t first, Range cols, T* out,
                                         int64_t out_stride, bool streaming) {
  // The stores cannot alias these local copies, so the copies can stay in registers.
  const Token<T> token = inputs;
  const float* h_res = token.h_res + first;
  const float* h_post = token.h_post + first;
  [[maybe_unused]] float own_res[outputs * outputs];
  [[maybe_unused]] float own_post[outputs];
  if constexpr (fixed_streams == outputs && registers >= 32) {
    h_res = static_cast<const float*>(__builtin_memcpy(own_res, h_res, sizeof own_res));
    h_post = static_cast<const float*>(__builtin_memcpy(own_post, h_post, sizeof own_post));
  }

  const int64_t streams = fixed_streams > 0 ? fixed_streams : token.streams;
  const auto mix_pack = [&](int64_t at, auto count, bool starts_line) {
    Pack sums[outputs];
    const Pack h_out = load<Order::any>(token.h_out + at, count);
    if (starts_line) prefetch_pack(token.h_out + at, token.h_out_ahead);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < outputs; ++i) sums[i] = coefficient(h_post + i) * h_out;
    for (int64_t j = 0; j < streams; ++j) {
      const Pack x = load<Order::any>(token.x + (j * token.x_stride) + at, count);
      if (starts_line) prefetch_pack(token.x + (j * token.x_stride) + at, token.x_ahead);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < outputs; ++i) {
        sums[i] = fma(coefficient(h_res + (j * streams) + i), x, sums[i]);
      }
    }
    TILEWRIGHT_UNROLL
    for (int i = 0; i < outputs; ++i) {
      T* to = out + ((first + i) * out_stride) + at;
      if (streams_interleave && std::is_same_v<decltype(count), Whole> && streaming) {
        stream<Order::any>(static_cast<T*>(__builtin_assume_aligned(to, cache_line)), sums[i]);
      } else {
        store<Order::any>(to, sums[i], count);
      }
    }
  };
  if constexpr (fixed_streams > 0) {
    constexpr int64_t line = std::max(cache_line / bytes_of<T>, pack_size);
    for (; cols.size() >= line; cols.begin += line) {
      TILEWRIGHT_UNROLL
      for (int64_t at = 0; at < line; at += pack_size) mix_pack(cols.begin + at, Whole{}, at == 0);
    }
  }
  for_each_pack(cols, [&](int64_t at, auto count) { mix_pack(at, count, true); });
}

template <class T>
void mix_all(const Token<T>& token, Range cols, T* out, int64_t out_stride,
             bool streaming = false) {
  if (token.streams == 4) return mix<4, 4>(token, 0, cols, out, out_stride, streaming);
  for (int64_t first = 0; first < token.streams; first += 4) {
    switch (token.streams - first) {
      case 1: mix<1>(token, first, cols, out, out_stride, streaming); break;
      case 2: mix<2>(token, first, cols, out, out_stride, streaming); break;
      case 3: mix<3>(token, first, cols, out, out_stride, streaming); break;
      default: mix<4>(token, first, cols, out, out_stride, streaming);
    }
  }
}

// The case without h_res. We do not multiply by an identity matrix, because its zeros would spread
// a NaN to the other streams.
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
Token<T> token_at(const PostOperands& operands, int64_t t, int64_t col, Range cols) {
  const auto ahead = [&](const Rows& rows) {
    return col + operands.strip >= cols.end
               ? rows.offsets().stride() - ((col - cols.begin) * bytes_of<T>)
               : operands.strip * bytes_of<T>;
  };
  return {operands.streams,
          operands.x.at<T>(t) + col,
          operands.x_stride,
          operands.identity ? nullptr : operands.h_res.at<float>(t),
          operands.h_out.at<T>(t) + col,
          operands.h_post.at<float>(t),
          ahead(operands.x),
          ahead(operands.h_out)};
}

/// Results that wait in the buffer. They are written one stream at a time, because interleaved
/// streaming stores are slow. They are written only after all their inputs were read, which makes
/// `out = x` safe for any n.
template <class T>
struct Strip {
  T* staged;
  T* out = nullptr;
  int64_t width = 0;

  /// Writes every `step`-th stream from `first` on.
  void write(const PostOperands& operands, int64_t first, int64_t step) const {
    for (int64_t i = first; width > 0 && i < operands.streams; i += step) {
      copy_row(out + (i * operands.out_stride), staged + (i * operands.strip), width,
               operands.streaming);
    }
  }
};

// Computing half of a strip alternates with writing half of the previous one, so that memory never
// idles.
template <class T>
void mix_tile(const PostOperands& operands, Tile tile, T* buffer) {
  constexpr int64_t parts = 2;
  const int64_t part_width = round_up(ceil_div(operands.strip, parts), pack_size);
  Strip<T> current{buffer};
  Strip<T> previous{buffer + (operands.streams * operands.strip)};
  for (int64_t t = tile.rows.begin; t < tile.rows.end; ++t) {
    for (int64_t col = tile.cols.begin; col < tile.cols.end; col += operands.strip) {
      current.out = operands.out.at<T>(t) + col;
      current.width = min(operands.strip, tile.cols.end - col);
      const Token<T> token = token_at<T>(operands, t, col, tile.cols);
      for (int64_t part = 0; part < parts; ++part) {
        const Range cols = nth_part(part, part_width, current.width);
        if (cols.size() > 0) mix_all(token, cols, current.staged, operands.strip);
        previous.write(operands, part, parts);
      }
      std::swap(current, previous);
    }
  }
  previous.write(operands, 0, 1);
}

/// With up to four streams, one pass reads all of a column before it writes any, so `out = x` is
/// safe without a buffer.
template <class T>
void mix_directly(Token<T> token, int64_t width, T* out, int64_t out_stride, bool streaming) {
  const int64_t head = -reinterpret_cast<std::intptr_t>(out) & (cache_line - 1);
  if (!streaming || head % bytes_of<T> != 0) return mix_all(token, {0, width}, out, out_stride);
  const int64_t first_line = min(head / bytes_of<T>, width);
  mix_all(token, {0, first_line}, out, out_stride);
  mix_all(token, {first_line, width}, out, out_stride, /*streaming=*/true);
}

template <class T>
void post(const PostOperands& operands, Tile tile, void* buffer) {
  const bool is_direct = operands.streams <= 4 && (!operands.streaming || streams_interleave);
  if (!operands.identity && !is_direct) return mix_tile(operands, tile, static_cast<T*>(buffer));
  for (int64_t t = tile.rows.begin; t < tile.rows.end; ++t) {
    const Token<T> token = token_at<T>(operands, t, tile.cols.begin, tile.cols);
    T* out = operands.out.at<T>(t) + tile.cols.begin;
    (operands.identity ? add_to_streams<T> : mix_directly<T>)(token, tile.cols.size(), out,
                                                              operands.out_stride,
                                                              operands.streaming);
  }
}

constexpr PostKernels kernels{.post = TILEWRIGHT_BY_FLOAT_TYPE(post)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::kernels);
