// mhc_pre's projection on AMX. split_product.h defines terms and steps.
//
// Tokens are the left operand, because they are many and their rows need no transposing. The weight
// is transposed and split into terms one *strip* at a time, which is one stream's part of a piece.
// That is costly, so the strip waits in the L2 cache while a block of up to 128 tokens passes in
// groups of 32. A strip is summed in float32, and the strips in float64.
//
// Packing an operand also finds its least and greatest magnitudes. If tiles would flush a term, or
// meet an Inf or a NaN, vectors multiply that token's strip instead. The choice and the sums depend
// on no other token, so neither do a token's bits.
#include "ops/mhc/pre/cpu/split_product.h"
#include "ops/mhc/pre/cpu/wide_dot.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;
using namespace simd::split_product;

template <class T>
class StripProjection {
 public:
  StripProjection(const ProjectionOperands& operands, Tile tile, int64_t stream,
                  AmxProjectionBuffer& buffer)
      : operands_(operands),
        tile_(tile),
        stream_(stream),
        buffer_(buffer),
        weight_(operands.weight + (stream * operands.shape.width) + tile.cols.begin) {}

  void add_to(double* totals) {
    const Magnitudes weight = pack_weight();
    for (int64_t first = tile_.rows.begin; first < tile_.rows.end; first += amx_side) {
      const Range group{first, min(first + amx_side, tile_.rows.end)};
      add_group(group, weight, totals + ((first - tile_.rows.begin) * (mixes_ + 1)));
    }
  }

 private:
  static constexpr int64_t x_terms = terms_of<T>;

  const T* x_of(int64_t token) const {
    return operands_.x.template at<T>(token) + (stream_ * operands_.x_stride) + tile_.cols.begin;
  }

  const float* weight_of(int64_t mix) const { return weight_ + (mix * operands_.weight_stride); }

  TilePair* packed_weight(int64_t mix_step) const {
    return buffer_.weight + (mix_step * steps_ * max_terms);
  }

  /// The column that a step holds at depth k. Tokens in bfloat16 are copied as they are, so there a
  /// word pairs neighbouring columns, and the weight must be packed to match.
  static int64_t column_at_depth(int64_t k) {
    return std::is_same_v<T, BFloat16> ? (k % tile_rows * 2) + (k / tile_rows) : k;
  }

  [[gnu::flatten]] Magnitudes pack_weight() const {
    constexpr int64_t bytes_ahead = 512;
    WatchedLoads<float> loads;
    for (int64_t mix = 0; mix < mixes_; mix += amx_side) {
      TilePair* step = packed_weight(mix / amx_side);
      for (int64_t at = 0; at < width_; at += amx_side, step += max_terms) {
        const int64_t count = min(amx_side, width_ - at);
        const Transposed block([&](int64_t r) {
          if (mix + r >= mixes_) return Pack{};
          prefetch_pack(weight_of(mix + r) + at, bytes_ahead);
          return loads.load(weight_of(mix + r) + at, count);
        });
        pack_right<max_terms>(step, [&](int64_t k) { return block.column(column_at_depth(k)); });
      }
    }
    return loads.magnitudes();
  }

  /// Packs one row of the left operand, and adds the row's squares to `sum_of_squares`.
  [[gnu::flatten]] Magnitudes pack_token(const T* x, int64_t row, double& sum_of_squares) const {
    WatchedLoads<T> loads;
    Pack squares{};
    TilePair* step = buffer_.x;
    for_each_pack({0, width_}, [&](int64_t at, auto count) {
      const Pack values = loads.template load<Order::any>(x + at, count);
      squares = fma(values, values, squares);
      if constexpr (std::is_same_v<T, BFloat16>) {
        store_vector(step->rows[row], load_bytes(x + at, count_of(count) * bytes_of<T>));
      } else {
        put_row<x_terms>(step, row, values);
      }
      step += x_terms;
    });
    sum_of_squares += total_of_squares(squares, x, width_);
    return loads.magnitudes();
  }

  /// Returns a fetcher for the next group. The block's last group is followed by its first again,
  /// in the next stream or the next piece.
  RowFetcher fetch_after(Range group) const {
    const bool ends_block = group.end == tile_.rows.end;
    const int64_t first = ends_block ? tile_.rows.begin : group.end;
    const int64_t to_next_strip = stream_ + 1 < operands_.shape.streams
                                      ? operands_.x_stride
                                      : width_ - (stream_ * operands_.x_stride);
    RowFetcher fetcher(width_ * bytes_of<T>);
    for (int64_t token = first; token < min(first + amx_side, tile_.rows.end); ++token) {
      fetcher.add(x_of(token) + (ends_block ? to_next_strip : 0));
    }
    return fetcher;
  }

  // A short group leaves stale rows in the left operand, but they reach only sums that are never
  // read.
  void add_group(Range group, Magnitudes weight, double* totals) const {
    const int64_t mix_steps = ceil_div(mixes_, amx_side);
    RowFetcher fetcher = fetch_after(group);
    fetcher.pace(group.size() + (mix_steps * steps_ * term_pairs<T>));

    bool on_tiles[amx_side];
    for (int64_t t = 0; t < group.size(); ++t) {
      double& squares = totals[(t * (mixes_ + 1)) + mixes_];
      on_tiles[t] = tiles_may_multiply(pack_token(x_of(group.begin + t), t, squares), weight);
      fetcher.step();
    }
    for (int64_t i = 0; i < mix_steps; ++i) {
      multiply_terms<x_terms, max_terms>(buffer_.x, packed_weight(i), steps_,
                                         &buffer_.sums[0][i * amx_side], max_mix_steps * amx_side,
                                         fetcher);
    }
    for (int64_t t = 0; t < group.size(); ++t, totals += mixes_ + 1) {
      if (!on_tiles[t]) project_on_vectors(x_of(group.begin + t), buffer_.sums[t]);
      for (int64_t r = 0; r < mixes_; ++r) totals[r] += buffer_.sums[t][r];
    }
  }

  [[gnu::noinline]] void project_on_vectors(const T* x, float* sums) const {
    for (int64_t r = 0; r < mixes_; ++r) {
      Pack sum{};
      for_each_pack({0, width_}, [&](int64_t at, auto count) {
        sum = fma(load<Order::natural>(x + at, count),
                  load<Order::natural>(weight_of(r) + at, count), sum);
      });
      sums[r] = sum_lanes(sum.low + sum.high);
    }
  }

  const ProjectionOperands& operands_;
  Tile tile_;
  int64_t stream_;
  AmxProjectionBuffer& buffer_;
  const float* weight_;
  int64_t mixes_ = operands_.shape.mixes;
  int64_t width_ = tile_.cols.size();
  int64_t steps_ = ceil_div(width_, amx_side);
};

template <class T>
void project(const ProjectionOperands& operands, Tile tile, AmxProjectionBuffer* buffer,
             double* totals) {
  // A piece is summed on its own first, so that the bits are the same whether or not workers share
  // a token's pieces.
  const int64_t count = tile.rows.size() * (operands.shape.mixes + 1);
  for (int64_t i = 0; i < count; ++i) buffer->piece_totals[i] = 0;
  const ConfiguredTiles tiles;
  for (int64_t stream = 0; stream < operands.shape.streams; ++stream) {
    StripProjection<T>(operands, tile, stream, *buffer).add_to(buffer->piece_totals);
  }
  for (int64_t i = 0; i < count; ++i) totals[i] += buffer->piece_totals[i];
}

constexpr AmxProjectionKernels amx_projection_kernels{.project = TILEWRIGHT_BY_FLOAT_TYPE(project)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::amx_projection_kernels);
