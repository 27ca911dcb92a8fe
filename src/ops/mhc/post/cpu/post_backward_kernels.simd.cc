// The CPU kernel of mhc_post_backward. post_backward.h defines sources and weights.
//
// A token is walked in *strips* of `backward_strip` columns. A weight's gradient is a dot product,
// which is summed in float32 within a strip and in float64 across strips.
#include "ops/mhc/post/cpu/post_backward_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/mhc/post/post_plan.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

constexpr int group_size = 4;

/// One strip of one source. The first source reads the strip of `grad` from memory, and the others
/// find it in the L1 cache.
template <class T>
struct Source {
  int64_t streams;
  const T* grad;
  int64_t grad_stride;
  const T* values;
  const float* weights;
  T* out;
  double* dots;
  int64_t width;
  bool streaming;

  // Each source prefetches its own next strip and that of one stream of `grad`, this many bytes
  // ahead.
  int64_t values_ahead;
  int64_t grad_ahead;
};

TILEWRIGHT_INLINE F32 add_products(Pack a, Pack b, F32 sum) {
  return fma(a.high, b.high, fma(a.low, b.low, sum));
}

/// Stores one pack. `write_row` would shift columns between lanes to suit the alignment, which
/// would change the dot products' bits.
template <class T, class Count>
TILEWRIGHT_INLINE void put(const Source<T>& source, int64_t at, Pack values, Count count) {
  if (std::is_same_v<Count, Whole> && source.streaming) {
    return stream<Order::any>(source.out + at, values);
  }
  store<Order::any>(source.out + at, values, count);
}

/// The kernel for the usual n. Weights and dot products stay in registers, and each pack is
/// unpacked once for both the source's gradient and the dot products.
template <class T>
[[gnu::flatten, gnu::noinline]] void with_four_streams(const Source<T>& original) {
  const Source<T> source = original;  // a copy that the stores cannot alias
  Pack weights[group_size];
  F32 dots[group_size] = {};
  TILEWRIGHT_UNROLL
  for (int i = 0; i < group_size; ++i) {
    weights[i] = splat_pack(load_vector<float>(source.weights + i));
  }
  for_each_pack({0, source.width}, [&](int64_t at, auto count) {
    prefetch_pack(source.values + at, source.values_ahead);
    prefetch_pack(source.grad + at, source.grad_ahead);
    const Pack values = load<Order::any>(source.values + at, count);
    Pack sum{};
    TILEWRIGHT_UNROLL
    for (int i = 0; i < group_size; ++i) {
      const Pack grad = load<Order::any>(source.grad + (i * source.grad_stride) + at, count);
      sum = i == 0 ? weights[i] * grad : fma(weights[i], grad, sum);
      dots[i] = add_products(values, grad, dots[i]);
    }
    put(source, at, sum, count);
  });
  TILEWRIGHT_UNROLL
  for (int i = 0; i < group_size; ++i) source.dots[i] += sum_lanes(dots[i]);
}

template <class T>
[[gnu::flatten, gnu::noinline]] void with_any_streams(const Source<T>& original) {
  const Source<T> source = original;
  for_each_pack({0, source.width}, [&](int64_t at, auto count) {
    prefetch_pack(source.values + at, source.values_ahead);
    prefetch_pack(source.grad + at, source.grad_ahead);
    Pack sum{};
    for (int64_t i = 0; i < source.streams; ++i) {
      sum = fma(splat_pack(load_vector<float>(source.weights + i)),
                load<Order::any>(source.grad + (i * source.grad_stride) + at, count), sum);
    }
    put(source, at, sum, count);
  });

  for (int64_t first = 0; first < source.streams; first += group_size) {
    const int64_t members = min<int64_t>(group_size, source.streams - first);
    F32 dots[group_size] = {};
    for_each_pack({0, source.width}, [&](int64_t at, auto count) {
      const Pack values = load<Order::any>(source.values + at, count);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < group_size; ++i) {  // a short group repeats its last stream
        const T* grad = source.grad + ((first + min<int64_t>(i, members - 1)) * source.grad_stride);
        dots[i] = add_products(values, load<Order::any>(grad + at, count), dots[i]);
      }
    });
    TILEWRIGHT_UNROLL
    for (int i = 0; i < group_size; ++i) {
      if (i < members) source.dots[first + i] += sum_lanes(dots[i]);
    }
  }
}

template <class T>
void backward(const PostBackwardOperands& operands, int64_t token, Range cols, double* dots) {
  const int64_t n = operands.streams;
  const int64_t first_weighted = operands.identity ? n : 0;
  const T* grad = operands.grad.at<T>(token);
  for (int64_t col = cols.begin; col < cols.end; col += backward_strip) {
    const int64_t width = min(backward_strip, cols.end - col);
    const auto ahead = [&](const Rows& rows) {
      return col + width == cols.end ? rows.offsets().stride() - (col * bytes_of<T>)
                                     : backward_strip * bytes_of<T>;
    };
    for (int64_t j = 0; j <= n; ++j) {
      const bool is_stream = j < n;
      T* out = col + (is_stream ? operands.out_x.at<T>(token) + (j * operands.out_x_stride)
                                : operands.out_h_out.at<T>(token));
      const bool streaming =
          operands.streaming && reinterpret_cast<std::intptr_t>(out) % cache_line == 0;
      if (j < first_weighted) {
        copy_row(out, grad + (j * operands.grad_stride) + col, width, streaming);
        continue;
      }
      double* source_dots = dots + ((j - first_weighted) * n);
      const Source<T> source{
          .streams = n,
          .grad = grad + (n > 0 ? col : 0),
          .grad_stride = operands.grad_stride,
          .values = col + (is_stream ? operands.x.at<T>(token) + (j * operands.x_stride)
                                     : operands.h_out.at<T>(token)),
          .weights = is_stream ? operands.h_res.at<float>(token) + (j * n)
                               : operands.h_post.at<float>(token),
          .out = out,
          .dots = source_dots,
          .width = width,
          .streaming = streaming,
          .values_ahead = ahead(is_stream ? operands.x : operands.h_out),
          .grad_ahead =
              ahead(operands.grad) + (is_stream ? j * operands.grad_stride * bytes_of<T> : 0),
      };
      n == group_size ? with_four_streams(source) : with_any_streams(source);
    }
  }
}

constexpr PostBackwardKernels backward_kernels{.backward = TILEWRIGHT_BY_FLOAT_TYPE(backward)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::backward_kernels);
