// mhc_pre_backward's two products on AMX. With A = f * dm, which has a row for each token:
//
//   projected       = A * weight          a group of 32 tokens at a time; the depth is the mixes
//   weight gradient += transpose(A) * x   a block of groups at a time; the depth is the tokens
//
// A unit splits its slice of the weight into terms once. It splits A twice, once for each product,
// which costs little beside the work on a slice. split_product.h defines terms, steps and depth.
#include "ops/mhc/pre/cpu/split_product.h"
#include "ops/mhc/pre/cpu/stream_gradient.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;
using namespace simd::split_product;

using Buffer = AmxPreBackwardBuffer;

/// The fallback for values that tiles may not multiply. Adds the sum of `factor(k) * row(k)` over
/// `depths` to `to`, which must have room for whole packs.
template <class Factor, class Row>
[[gnu::noinline]] void add_on_vectors(float* to, int64_t width, Range depths, Factor factor,
                                      Row row) {
  for (int64_t at = 0; at < width; at += pack_size) {
    const int64_t count = min(pack_size, width - at);
    Pack sum{};
    for (int64_t k = depths.begin; k < depths.end; ++k) {
      sum = fma(splat_pack(factor(k)), load<Order::natural>(row(k) + at, count), sum);
    }
    store<Order::natural>(to + at, load<Order::natural>(to + at) + sum);
  }
}

template <class T>
class UnitSpread {
 public:
  UnitSpread(const PreBackwardOperands& operands, const PreBackwardUnit& unit, Buffer& buffer)
      : operands_(operands), unit_(unit), buffer_(buffer) {}

  void run() {
    const Magnitudes weight = pack_weight();
    for (int64_t r = 0; wants_weight_ && r < mixes_; ++r) clear(buffer_.weight_gradient[r]);
    const Range tokens = unit_.tile.rows;
    for (int64_t first = tokens.begin; first < tokens.end; first += amx_block) {
      spread_block({first, min(first + amx_block, tokens.end)}, weight);
    }
    for (int64_t r = 0; wants_weight_ && r < mixes_; ++r) {
      copy_row(unit_.out_weight + (r * unit_.out_weight_stride) + flat_column_,
               buffer_.weight_gradient[r], width_, /*streaming=*/false);
    }
  }

 private:
  static constexpr int64_t x_terms = terms_of<T>;

  /// Tracks the magnitudes of the two operands of a block's part of the weight's gradient.
  struct BlockLoads {
    WatchedLoads<float> mix_gradients;
    WatchedLoads<T> x;
  };

  const T* x_of(int64_t token) const { return TokenSlices<T>(operands_, unit_, token).x; }

  const float* weight_of(int64_t mix) const {
    return operands_.weight + (mix * operands_.weight_stride) + flat_column_;
  }

  const float* mix_gradients_of(int64_t token) const {
    return operands_.mix_gradients + (token * operands_.plan.padded_mixes);
  }

  /// Loads one step of token t's row of A, or zeros if t is past the end of `group`.
  Pack load_mix_gradients(WatchedLoads<float>& loads, Range group, int64_t t, int64_t step) const {
    if (t >= group.size()) return Pack{};
    const int64_t mix = step * amx_side;
    return loads.load(mix_gradients_of(group.begin + t) + mix, min(amx_side, mixes_ - mix));
  }

  int64_t columns_in(int64_t step) const { return min(amx_side, width_ - (step * amx_side)); }

  void clear(float* row) const {
    __builtin_memset(row, 0, column_steps_ * amx_side * sizeof(float));
  }

  TilePair* packed_weight(int64_t column_step) const {
    return buffer_.weight + (column_step * mix_steps_ * max_terms);
  }

  TilePair* packed_x(int64_t column_step) const {
    return buffer_.x + (column_step * Buffer::token_steps * x_terms);
  }

  TilePair* transposed_mix_gradients(int64_t mix_step) const {
    return buffer_.transposed_mix_gradients + (mix_step * Buffer::token_steps * max_terms);
  }

  [[gnu::flatten]] Magnitudes pack_weight() const {
    WatchedLoads<float> loads;
    for (int64_t c = 0; c < column_steps_; ++c) {
      for (int64_t i = 0; i < mix_steps_; ++i) {
        pack_right<max_terms>(packed_weight(c) + (i * max_terms), [&](int64_t k) {
          const int64_t mix = (i * amx_side) + k;
          return mix < mixes_ ? loads.load(weight_of(mix) + (c * amx_side), columns_in(c)) : Pack{};
        });
      }
    }
    return loads.magnitudes();
  }

  void spread_block(Range block, Magnitudes weight) const {
    const int64_t groups = ceil_div(block.size(), amx_side);
    BlockLoads loads;
    for (int64_t i = 0; i < groups; ++i) {
      const int64_t first = block.begin + (i * amx_side);
      const Range group{first, min(first + amx_side, block.end)};
      const bool sums_block = wants_weight_ && i + 1 == groups;
      const int64_t pairs = term_pairs<float> + (sums_block ? groups * term_pairs<T> : 0);
      RowFetcher fetcher = fetch_tokens<T, amx_side>(operands_, unit_, group.end);
      fetcher.pace((column_steps_ * mix_steps_ * pairs) + (steps_per_row * group.size()));

      project_group(group, weight, fetcher);
      write_group(group, fetcher);
      if (wants_weight_) loads = pack_group(group, i, loads);
      if (sums_block) add_weight_gradient(block, loads, fetcher);
    }
  }

  [[gnu::flatten]] void project_group(Range group, Magnitudes weight, RowFetcher& fetcher) const {
    WatchedLoads<float> loads;
    for (int64_t i = 0; i < mix_steps_; ++i) {
      pack_left<max_terms>(buffer_.mix_gradients + (i * max_terms),
                           [&](int64_t t) { return load_mix_gradients(loads, group, t, i); });
    }
    if (tiles_may_multiply(loads.magnitudes(), weight)) {
      for (int64_t c = 0; c < column_steps_; ++c) {
        multiply_terms<max_terms, max_terms>(buffer_.mix_gradients, packed_weight(c), mix_steps_,
                                             &buffer_.projected[0][c * amx_side], Buffer::stride,
                                             fetcher);
      }
      return;
    }
    for (int64_t t = 0; t < group.size(); ++t) {
      const float* factors = mix_gradients_of(group.begin + t);
      clear(buffer_.projected[t]);
      add_on_vectors(
          buffer_.projected[t], width_, {0, mixes_}, [&](int64_t r) { return factors[r]; },
          [&](int64_t r) { return weight_of(r); });
    }
  }

  /// Writing a row takes about as long as multiplying this many pairs of terms.
  static constexpr int64_t steps_per_row = 4;

  void write_group(Range group, RowFetcher& fetcher) const {
    for (int64_t token = group.begin; token < group.end; ++token) {
      for (int64_t i = 0; i < steps_per_row; ++i) fetcher.step();
      write_stream_gradient(TokenSlices<T>(operands_, unit_, token), operands_.terms[token],
                            unit_.stream, buffer_.projected[token - group.begin], width_,
                            operands_.streaming);
    }
  }

  /// Packs a group of tokens as one step of both operands of the weight's gradient. Missing tokens
  /// are zeros in both operands, because a stale NaN times zero would be NaN.
  [[gnu::flatten]] BlockLoads pack_group(Range group, int64_t step, BlockLoads loads) const {
    for (int64_t i = 0; i < mix_steps_; ++i) {
      const Transposed block(
          [&](int64_t t) { return load_mix_gradients(loads.mix_gradients, group, t, i); });
      pack_left<max_terms>(transposed_mix_gradients(i) + (step * max_terms),
                           [&](int64_t r) { return block.column(r); });
    }
    // We pack two rows at a time, because all 32 may fall into one set of the L1 cache.
    for (int64_t k = 0; k < tile_rows; ++k) {
      const T* first = k < group.size() ? x_of(group.begin + k) : nullptr;
      const T* second = k + tile_rows < group.size() ? x_of(group.begin + k + tile_rows) : nullptr;
      for_each_pack({0, width_}, [&](int64_t at, auto count) {
        const auto get = [&](const T* x) {
          return x != nullptr ? loads.x.load(x + at, count) : Pack{};
        };
        put_depths<x_terms>(packed_x(at / amx_side) + (step * x_terms), k, get(first), get(second));
      });
    }
    return loads;
  }

  // Each block's sums start from zero and are then added to the total, so that a long part of the
  // tokens has no more rounding error than it has on vectors.
  void add_weight_gradient(Range block, const BlockLoads& loads, RowFetcher& fetcher) const {
    if (!tiles_may_multiply(loads.mix_gradients.magnitudes(), loads.x.magnitudes())) {
      return add_weight_gradient_on_vectors(block);
    }
    for (int64_t i = 0; i < mix_steps_; ++i) {
      for (int64_t c = 0; c < column_steps_; ++c) {
        multiply_terms<max_terms, x_terms>(transposed_mix_gradients(i), packed_x(c),
                                           ceil_div(block.size(), amx_side), buffer_.sums[0],
                                           amx_side, fetcher);
        for (int64_t r = 0; r < min(amx_side, mixes_ - (i * amx_side)); ++r) {
          float* total = &buffer_.weight_gradient[(i * amx_side) + r][c * amx_side];
          store<Order::natural>(
              total, load<Order::natural>(total) + load<Order::natural>(buffer_.sums[r]));
        }
      }
    }
  }

  void add_weight_gradient_on_vectors(Range block) const {
    const T* x[amx_block];
    for (int64_t t = 0; t < block.size(); ++t) x[t] = x_of(block.begin + t);
    for (int64_t first = 0; first < block.size(); first += amx_side) {
      for (int64_t r = 0; r < mixes_; ++r) {
        add_on_vectors(
            buffer_.weight_gradient[r], width_, {first, min(first + amx_side, block.size())},
            [&](int64_t t) { return mix_gradients_of(block.begin + t)[r]; },
            [&](int64_t t) { return x[t]; });
      }
    }
  }

  const PreBackwardOperands& operands_;
  const PreBackwardUnit& unit_;
  Buffer& buffer_;
  bool wants_weight_ = unit_.out_weight != nullptr;
  int64_t mixes_ = operands_.shape.mixes;
  int64_t mix_steps_ = ceil_div(mixes_, amx_side);
  int64_t width_ = unit_.tile.cols.size();
  int64_t column_steps_ = ceil_div(width_, amx_side);
  int64_t flat_column_ = (unit_.stream * operands_.shape.width) + unit_.tile.cols.begin;
};

template <class T>
void spread(const PreBackwardOperands& operands, PreBackwardUnit unit, Buffer* buffer) {
  const ConfiguredTiles tiles;
  UnitSpread<T>(operands, unit, *buffer).run();
}

constexpr AmxPreBackwardKernels amx_pre_backward_kernels{.spread =
                                                             TILEWRIGHT_BY_FLOAT_TYPE(spread)};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::amx_pre_backward_kernels);
