// mhc_pre's projection on vectors. It takes dot products with the weight as it is stored, because
// for one token, packing the weight would cost more than the whole job. Each sum has a vector to
// itself, so its bits do not depend on the other tokens of the block.
#include "ops/mhc/pre/cpu/projection_kernels.h"

#include "ops/mhc/pre/cpu/wide_dot.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

using StripRow = float[projection_strip + 16];

/// Converts a strip to float32, and returns its sum of squares. `to` must have room for whole
/// packs.
template <class T>
TILEWRIGHT_INLINE double widen_strip(const T* from, int64_t width, float* to) {
  Pack squares{};
  for_each_pack({0, width}, [&](int64_t at, auto count) {
    const Pack x = load<Order::natural>(from + at, count);
    store<Order::natural>(to + at, x);
    squares = fma(x, x, squares);
  });
  return total_of_squares(squares, to, width);
}

/// One strip of the weight, and the distance to the next one for prefetching.
struct WeightStrip {
  const float* first;
  int64_t stride;
  int64_t mixes;
  int64_t width;
  int64_t bytes_to_next;
};

/// Adds a register tile of dot products to `sums`, which has a vector for each mix and token. Each
/// call also prefetches one strip of the next piece, `x_ahead`, because prefetching all of those
/// strips at once would stall.
template <int tokens, int rows, bool fetches_weight = true>
[[gnu::noinline]] void multiply(const StripRow* x, const WeightStrip& strip, int64_t mix,
                                const void* x_ahead, int64_t x_size, float* sums) {
  const float* weight[rows];
  TILEWRIGHT_UNROLL
  for (int r = 0; r < rows; ++r) {  // a short tile repeats its last row
    weight[r] = strip.first + (min(mix + r, strip.mixes - 1) * strip.stride);
  }
  const int64_t weight_ahead = mix + rows < strip.mixes
                                   ? rows * strip.stride * bytes_of<float>
                                   : strip.bytes_to_next - (mix * strip.stride * bytes_of<float>);
  F32 tile[tokens][rows] = {};
  const auto step = [&](int64_t at, auto load_weight) __attribute__((always_inline)) {
    F32 factors[rows];
    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) factors[r] = load_weight(weight[r] + at);
    TILEWRIGHT_UNROLL
    for (int t = 0; t < tokens; ++t) {
      const F32 values = load_vector<F32>(x[t] + at);
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) tile[t][r] = fma(values, factors[r], tile[t][r]);
    }
  };

  constexpr int64_t line = cache_line / bytes_of<float>;
  const int64_t width = strip.width;
  int64_t at = 0;
  for (; at + line <= width; at += line) {
    prefetch(x_ahead, at * x_size);
    TILEWRIGHT_UNROLL
    for (int r = 0; r < (fetches_weight ? rows : 0); ++r) prefetch(weight[r] + at, weight_ahead);
    TILEWRIGHT_UNROLL
    for (int64_t i = 0; i < line; i += lanes) {
      step(at + i, [](const float* from) { return load_vector<F32>(from); });
    }
  }
  for (; at < width; at += lanes) {
    const int64_t bytes = (width - at) * bytes_of<float>;
    step(at, [&](const float* from) { return as<F32>(load_bytes(from, bytes)); });
  }

  TILEWRIGHT_UNROLL
  for (int r = 0; r < rows; ++r) {
    TILEWRIGHT_UNROLL
    for (int t = 0; t < tokens; ++t) {
      float* sum = sums + ((((mix + r) * max_block) + t) * lanes);
      store_vector(sum, load_vector<F32>(sum) + tile[t][r]);
    }
  }
}

/// Where a token's strip lies in the next piece: first in `upcoming`, then in x.
using Ahead = std::array<const void*, 2>;

void multiply_block(ProjectionBuffer& buffer, int64_t tokens, const WeightStrip& strip,
                    const Ahead* ahead, int64_t x_size) {
  constexpr int rows = registers >= 32 ? 6 : 3;
  const int64_t grouped = round_down(tokens, token_group);
  for (int64_t mix = 0, turn = 0; mix < strip.mixes; mix += rows, ++turn) {
    for (int64_t t = 0; t < grouped; t += token_group) {
      const auto kernel = t == 0 ? multiply<token_group, rows> : multiply<token_group, rows, false>;
      kernel(buffer.x + t, strip, mix, ahead[t + (turn % token_group)][turn / token_group % 2],
             x_size, buffer.sums + (t * lanes));
    }
  }
  for (int64_t mix = 0; mix < strip.mixes; mix += 6) {
    for (int64_t t = grouped; t < tokens; ++t) {
      multiply<1, 6>(buffer.x + t, strip, mix, ahead[t][0], x_size, buffer.sums + (t * lanes));
    }
  }
}

template <class T>
void project(const ProjectionOperands& operands, Tile tile, ProjectionBuffer* buffer,
             double* totals) {
  const PreShape& shape = operands.shape;
  const int64_t tokens = tile.rows.size();
  const int64_t stride = shape.mixes + 1;
  const T* x[max_block];
  const T* x_next[max_block];
  const T* upcoming[max_block];
  const bool ends_block = tile.cols.end == shape.width;
  for (int64_t t = 0; t < tokens; ++t) {
    const int64_t token = tile.rows.begin + t;
    const int64_t next = ends_block ? min(token + tokens, shape.tokens - 1) : token;
    const int64_t next_col = ends_block ? 0 : tile.cols.end;
    x[t] = operands.x.at<T>(token);
    x_next[t] = operands.x.at<T>(next) + next_col;
    upcoming[t] = operands.upcoming.at<T>(next) + next_col;
  }
  for (int64_t mix = 0; mix < round_up(shape.mixes, 6); ++mix) {
    for (int64_t t = 0; t < tokens; ++t) {
      store_vector(buffer->sums + (((mix * max_block) + t) * lanes), F32{});
    }
  }

  double squares[max_block] = {};
  for (int64_t j = 0; j < shape.streams; ++j) {
    for (int64_t col = tile.cols.begin; col < tile.cols.end; col += projection_strip) {
      const int64_t width = min(projection_strip, tile.cols.end - col);
      const bool ends_stream = col + width == tile.cols.end;
      const int64_t next_j = ends_stream ? (j + 1) % shape.streams : j;
      const int64_t next_col = ends_stream && next_j > 0 ? tile.cols.begin : col + width;
      Ahead ahead[max_block];
      for (int64_t t = 0; t < tokens; ++t) {
        squares[t] += widen_strip(x[t] + (j * operands.x_stride) + col, width, buffer->x[t]);
        ahead[t] = {upcoming[t] + (j * operands.upcoming_stride) + (col - tile.cols.begin),
                    x_next[t] + (j * operands.x_stride) + (col - tile.cols.begin)};
      }
      const WeightStrip strip{
          .first = operands.weight + (j * shape.width) + col,
          .stride = operands.weight_stride,
          .mixes = shape.mixes,
          .width = width,
          .bytes_to_next = (((next_j - j) * shape.width) + next_col - col) * bytes_of<float>};
      multiply_block(*buffer, tokens, strip, ahead, bytes_of<T>);
    }
  }

  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t mix = 0; mix < shape.mixes; ++mix) {
      totals[(t * stride) + mix] +=
          sum_lanes(load_vector<F32>(buffer->sums + (((mix * max_block) + t) * lanes)));
    }
    totals[(t * stride) + shape.mixes] += squares[t];
  }
}

constexpr ProjectionKernels projection_kernels{.project = TILEWRIGHT_BY_FLOAT_TYPE(project)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::projection_kernels);
