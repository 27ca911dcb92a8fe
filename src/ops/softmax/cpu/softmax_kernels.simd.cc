// The CPU kernels of softmax_grad_front and softmax_grad. softmax_plan.h defines chunks and strips.
#include "ops/softmax/cpu/softmax_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/softmax/softmax_plan.h"

namespace tilewright::softmax::on_cpu {
namespace {

using namespace simd;

/// Prefetches both inputs.
template <class T>
struct Ahead {
  explicit Ahead(const Operands& operands)
      : of_dy(operands.cols * bytes_of<T>, operands.dy.offsets().stride()),
        of_y(operands.cols * bytes_of<T>, operands.y.offsets().stride()) {}

  TILEWRIGHT_INLINE void operator()(const T* dy, const T* y) const {
    of_dy.pack(dy);
    of_y.pack(y);
  }

  ReadAhead of_dy;
  ReadAhead of_y;
};

/// The float32 dot product of one chunk. It calls `meanwhile(position)` after it reads each pack. A
/// store before the read would stall it whenever rows are whole pages long, because the core
/// compares only the offsets within a page.
template <class T, class Meanwhile>
TILEWRIGHT_INLINE float chunk_dot(const T* dy, const T* y, int64_t length, Meanwhile meanwhile) {
  // 64 partial sums (32 with 128-bit vectors) hide the latency of the additions. They also keep a
  // chunk's error well inside the tolerance, which one running sum would miss.
  constexpr int packs = lanes == 16 ? 2 : 4;
  Pack sums[packs] = {};
  int64_t col = 0;
  for (; col + (packs * pack_size) <= length; col += packs * pack_size) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < packs; ++i) {
      const int64_t at = col + (i * pack_size);
      sums[i] = fma(load<Order::any>(dy + at), load<Order::any>(y + at), sums[i]);
      meanwhile(at);
    }
  }
  for_each_pack({col, length}, [&](int64_t at, auto count) {
    sums[0] = fma(load<Order::any>(dy + at, count), load<Order::any>(y + at, count), sums[0]);
    meanwhile(at);
  });
  Pack total = sums[0] + sums[1];
  if constexpr (packs == 4) total = total + (sums[2] + sums[3]);
  return sum_lanes(total.low + total.high);
}

/// Attention heads are so short that loop overhead decides how many rows the core has in flight. If
/// `length` is that of a usual head, this calls `body` with it as a constant, and returns true.
template <class Body>
TILEWRIGHT_INLINE bool as_head(int64_t length, Body body) {
  if (length == 64) body(std::integral_constant<int64_t, 64>{});
  if (length == 128) body(std::integral_constant<int64_t, 128>{});
  return length == 64 || length == 128;
}

template <class T>
[[gnu::flatten]] void add_sums(const Operands& operands, Tile tile, double* sums) {
  auto dy_rows = operands.dy.from<T>(tile.rows.begin);
  auto y_rows = operands.y.from<T>(tile.rows.begin);
  const Ahead<T> ahead(operands);
  const auto dot = [&](const T* dy, const T* y, int64_t length) {
    return chunk_dot(dy, y, length, [&](int64_t at) { ahead(dy + at, y + at); });
  };

  const auto add_heads = [&](auto length) {
    for (int64_t row = 0; row < tile.rows.size(); ++row) {
      sums[row] += dot(dy_rows.next(), y_rows.next(), length);
    }
  };
  if (as_head(operands.cols, add_heads)) return;

  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    const T* dy = dy_rows.next();
    const T* y = y_rows.next();
    for (int64_t col = tile.cols.begin; col < tile.cols.end; col += chunk_columns) {
      sums[row] += dot(dy + col, y + col, min(chunk_columns, tile.cols.end - col));
    }
  }
}

/// Returns a function that computes one pack of a row's gradient, as `write_row` expects.
template <class T>
TILEWRIGHT_INLINE auto gradient_of(const T* dy, const T* y, double sum) {
  return [dy, y, z = splat_pack(static_cast<float>(sum))](int64_t at, auto count)
             __attribute__((always_inline)) {
               return load<Order::any>(y + at, count) * (load<Order::any>(dy + at, count) - z);
             };
}

template <class T>
[[gnu::flatten]] void gradient(const Operands& operands, Tile tile, const double* sums) {
  const int64_t col = tile.cols.begin;
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    write_row<Order::any>(
        operands.out.at<T>(row) + col, tile.cols.size(), operands.streaming,
        gradient_of(operands.dy.at<T>(row) + col, operands.y.at<T>(row) + col, *sums++));
  }
}

/// Writes each row's gradient while it sums the next row, so that memory never waits for a second
/// pass.
template <class T>
[[gnu::flatten]] void long_rows(const Operands& operands, Tile tile) {
  const int64_t length = tile.cols.end;
  const bool streaming = operands.streaming;
  const Ahead<T> ahead(operands);
  double sum = 0;
  add_sums<T>(operands, {{tile.rows.begin, tile.rows.begin + 1}, tile.cols}, &sum);
  for (int64_t row = tile.rows.begin; row + 1 < tile.rows.end; ++row) {
    const auto result =
        gradient_of(operands.dy.at<T>(row), operands.y.at<T>(row), std::exchange(sum, 0));
    T* out = operands.out.at<T>(row);
    const auto write_plainly = [&](int64_t at, auto count) {
      store<Order::any>(out + at, result(at, count), count);
    };

    // Sums start at column 0, so that alignment cannot change them. Streaming stores must start at
    // a cache line, so only the part `beside` is written during the sum.
    const Range beside =
        streaming ? streamable_part(out, length) : Range{0, round_down(length, pack_size)};
    for_each_pack({0, beside.begin}, write_plainly);
    const T* dy = operands.dy.at<T>(row + 1);
    const T* y = operands.y.at<T>(row + 1);
    for (int64_t col = 0; col < length; col += chunk_columns) {
      sum += chunk_dot(dy + col, y + col, min(chunk_columns, length - col), [&](int64_t at) {
        ahead(dy + col + at, y + col + at);
        at += beside.begin + col;
        if (at >= beside.end) return;
        streaming ? stream<Order::any>(out + at, result(at, Whole{})) : write_plainly(at, Whole{});
      });
    }
    for_each_pack({beside.end, length}, write_plainly);
  }
  gradient<T>(operands, {{tile.rows.end - 1, tile.rows.end}, tile.cols}, &sum);
}

// The core runs ahead into the next short row by itself, so that row's reads overlap this row's
// writes without our help.
template <class T>
[[gnu::flatten]] void short_rows(const Operands& operands, Tile tile) {
  auto dy_rows = operands.dy.from<T>(tile.rows.begin);
  auto y_rows = operands.y.from<T>(tile.rows.begin);
  auto out_rows = operands.out.from<T>(tile.rows.begin);
  const Ahead<T> ahead(operands);
  const bool streaming = operands.streaming;
  const auto write_rows = [&](auto length) {
    for (int64_t row = 0; row < tile.rows.size(); ++row) {
      const T* dy = dy_rows.next();
      const T* y = y_rows.next();
      const auto result = gradient_of(dy, y, chunk_dot(dy, y, length, [](int64_t) {}));
      write_row<Order::any>(out_rows.next(), length, streaming, [&](int64_t at, auto count) {
        // Prefetching among the writes is a sixth faster than prefetching in the sum.
        ahead(dy + at, y + at);
        return result(at, count);
      });
    }
  };
  if (!as_head(operands.cols, write_rows)) write_rows(operands.cols);
}

/// Some rows of a few columns.
template <class T>
struct Strip {
  const T* first;
  int64_t stride;
};

/// Views each `group` rows as one longer row. Rows that have gaps are first copied to `buffer`.
template <class T>
TILEWRIGHT_INLINE Strip<T> grouped(Strip<T> strip, int64_t rows, int64_t width, int64_t group,
                                   T* buffer) {
  if (group == 1) return strip;
  if (strip.stride == width) return {strip.first, group * width};
  for (int64_t row = 0; row < rows; ++row) {
    copy_row(buffer + (row * width), strip.first + (row * strip.stride), width, false);
  }
  return {buffer, group * width};
}

template <class T>
[[gnu::flatten, gnu::noinline]] void add_products(Strip<T> dy, Strip<T> y, Range rows,
                                                  int64_t width, double* sums) {
  for_each_pack({0, width}, [&](int64_t at, auto count) {
    Pack sum{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      prefetch_pack(dy.first + at, (row + column_chunk_rows) * dy.stride * bytes_of<T>);
      prefetch_pack(y.first + at, (row + column_chunk_rows) * y.stride * bytes_of<T>);
      sum = fma(load<Order::natural>(dy.first + (row * dy.stride) + at, count),
                load<Order::natural>(y.first + (row * y.stride) + at, count), sum);
    }
    store_wide(sums + at, load_wide(sums + at) + widen(sum));
  });
}

/// Writes the sums of `width` neighbouring columns to `z`, repeated `axis.group` times to match
/// grouped rows. `z` must have room for whole packs.
template <class T>
void sum_columns(const T* dy, const T* y, const SummedAxis& axis, int64_t width, float* z) {
  const int64_t group = axis.group;
  alignas(cache_line) double sums[max_strip];
  T buffers[2][column_chunk_rows * max_group_columns];
  for (int64_t at = 0; at < group * width; at += pack_size) store_wide(sums + at, {});
  for (int64_t first = 0; first < axis.length; first += column_chunk_rows * group) {
    const int64_t rows = min(column_chunk_rows * group, axis.length - first);
    const Strip<T> dy_rows =
        grouped<T>({dy + (first * axis.dy_stride), axis.dy_stride}, rows, width, group, buffers[0]);
    const Strip<T> y_rows =
        grouped<T>({y + (first * axis.y_stride), axis.y_stride}, rows, width, group, buffers[1]);
    const int64_t whole = rows == column_chunk_rows * group ? column_chunk_rows : rows / group;
    add_products(dy_rows, y_rows, {0, whole}, group * width, sums);
    if (const int64_t rest = rows - (whole * group); rest > 0) {
      add_products(dy_rows, y_rows, {whole, whole + 1}, rest * width, sums);
    }
  }
  for (int64_t at = (group - 1) * width - 1; at >= 0; --at) sums[at] += sums[at + width];
  for (int64_t at = 0; at < width; at += pack_size) {
    store<Order::natural>(z + at, narrow(load_wide(sums + at)));
  }
  for (int64_t at = width; at < group * width; ++at) z[at] = z[at - width];
}

template <class T>
[[gnu::flatten]] void columns(const Operands& operands, const SummedAxis& axis, Result result,
                              Tile tile) {
  const int64_t width = tile.cols.size();
  const bool dense = axis.dy_stride == width && axis.y_stride == width && axis.out_stride == width;
  const int64_t step = dense ? axis.group : 1;
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    const T* dy = operands.dy.at<T>(row) + tile.cols.begin;
    const T* y = operands.y.at<T>(row) + tile.cols.begin;
    alignas(cache_line) float z[max_strip];
    sum_columns(dy, y, axis, width, z);
    if (result == Result::front) {
      copy_row(operands.out.at<float>(row) + tile.cols.begin, z, width, false);
      continue;
    }
    T* out = operands.out.at<T>(row) + tile.cols.begin;
    for (int64_t c = 0; c < axis.length; c += step) {
      write_row<Order::natural>(
          out + (c * axis.out_stride), min(step, axis.length - c) * width, operands.streaming,
          [&](int64_t at, auto count) {
            prefetch_pack(dy + at, (c + 2 * step) * axis.dy_stride * bytes_of<T>);
            prefetch_pack(y + at, (c + 2 * step) * axis.y_stride * bytes_of<T>);
            return load<Order::natural>(y + (c * axis.y_stride) + at, count) *
                   (load<Order::natural>(dy + (c * axis.dy_stride) + at, count) -
                    load<Order::natural>(z + at, count));
          });
    }
  }
}

constexpr Kernels kernels{
    .add_sums = TILEWRIGHT_BY_FLOAT_TYPE(add_sums),
    .gradient = TILEWRIGHT_BY_FLOAT_TYPE(gradient),
    .long_rows = TILEWRIGHT_BY_FLOAT_TYPE(long_rows),
    .short_rows = TILEWRIGHT_BY_FLOAT_TYPE(short_rows),
    .columns = TILEWRIGHT_BY_FLOAT_TYPE(columns),
};

}  // namespace
}  // namespace tilewright::softmax::on_cpu

TILEWRIGHT_EXPORT_KERNELS(softmax::on_cpu::kernels);
