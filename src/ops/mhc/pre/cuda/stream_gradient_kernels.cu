// The gradients of the streams and of the weight, in one pass on tensor cores.
//
// Both products are computed transposed, with columns of the streams as their rows:
//
//     dx[col, token]    = sum over mixes of weight[col, mix] * (f * dm)[mix, token]
//     dweight[col, mix] = sum over tokens of x[col, token] * (f * dm)[token, mix]
//
// A lane therefore has the same four columns throughout, for two of every eight tokens and two
// mixes of every tile. It keeps its part of the weight, and of the weight's gradient, in registers
// as the tokens pass.
#include "ops/mhc/pre/cuda/bfloat16_parts.cuh"
#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/reduce/cuda/reduce_arithmetic.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

constexpr int lane_cols = 4;
constexpr int warp_cols = 8 * lane_cols;
constexpr int group_tokens = 8;
static_assert(stream_gradient_threads / warp_size * warp_cols == stream_gradient_cols);

/// A lane's columns of its two tokens, or of its two mixes.
using Pairs = float[2][lane_cols];

template <class T, bool whole, int tiles>
class StreamGradient {
 public:
  __device__ explicit StreamGradient(const StreamGradientArgs& args) : args_(args) {
    const auto [unit, stream] = divide(blockIdx.x, args.by_streams);
    const auto [split, strip] = divide(unit, args.strips);
    split_ = split;
    stream_ = static_cast<int>(stream);
    const int64_t warp_col = (strip * stream_gradient_cols) + (threadIdx.x / warp_size * warp_cols);
    col_ = warp_col + (lane_row() * lane_cols);
    remaining_ = C::remaining_at(col_, args.width);
    has_columns_ = warp_col < args.width;
  }

  __device__ void run() {
    auto& stage = block_shared<Stage>();
    fetch_weights();
    const int64_t begin = split_ * args_.split_tokens;
    const int64_t end = min(begin + args_.split_tokens, args_.records.tokens);
#pragma unroll 1
    for (int64_t first = begin; first < end; first += stage_tokens) {
      const auto count = static_cast<int>(min(end - first, int64_t{stage_tokens}));
      fill(stage, first, count);
      __syncthreads();
#pragma unroll 1
      for (int token = 0; has_columns_ && token < count; token += batch * group_tokens) {
        Group groups[batch];
#pragma unroll
        for (int k = 0; k < batch; ++k) fetch(groups[k], stage, token + (k * group_tokens), count);
#pragma unroll
        for (int k = 0; k < batch; ++k) {
          if (token + (k * group_tokens) >= count) break;
          write_streams(groups[k], stage, token + (k * group_tokens), count);
          if (wants_weight()) add_to_weights(groups[k], stage, token + (k * group_tokens));
        }
      }
      __syncthreads();
    }
    if (wants_weight()) write_weights();
  }

 private:
  using C = Clipped<T, lane_cols, whole>;

  /// How many groups of tokens have their loads in flight together. Registers set the limit.
  static constexpr int batch = tiles == usual_tiles ? 8 / sizeof(T) : 1;

  static constexpr int stage_tokens = stream_gradient_tokens / (tiles == usual_tiles ? 1 : 2);
  static_assert(stage_tokens <= stream_gradient_threads &&
                stage_tokens % (batch * group_tokens) == 0);

  /// What the block needs of one token, for its own stream. The pointers of absent gradients are
  /// null.
  struct alignas(16) Token {
    const T* x;
    const T* grad_x;
    const T* grad_h_in;
    T* out_x;
    float h_pre;
    float factor;
    float pull;
    float unit;
  };

  struct Stage {
    Token tokens[stage_tokens];

    /// `parts_of` f * dm, padded with zeros. A row has an odd number of tiles, which spreads the
    /// rows over the banks of shared memory.
    uint32_t dm[stage_tokens][(tiles | 1) * tile_mixes];
  };

  struct Group {
    typename C::Pack x[2];
    typename C::Pack grad_x[2];
    typename C::Pack grad_h_in[2];
  };

  static __device__ int lane_row() { return lane_number() / 4; }

  /// The index of this lane's first or second among eight tokens or mixes.
  static __device__ int own(int which) { return (lane_number() % 4 * 2) + which; }

  __device__ int mixes() const { return args_.records.mixes; }
  __device__ bool has_tile(int tile) const {
    return tiles == usual_tiles || tile * tile_mixes < mixes();
  }
  __device__ bool wants_weight() const { return args_.out_weight.out.base != nullptr; }
  __device__ int64_t weight_col() const { return (stream_ * args_.width) + col_; }

  /// Arranges `values` as the A operands of two mmas, each of which takes two of the lane's
  /// columns. An operand has both columns for the first token or mix, and then both for the second.
  template <class Convert>
  static __device__ void to_operands(uint32_t (&operands)[2][4], const Pairs& values,
                                     Convert convert) {
#pragma unroll
    for (int e = 0; e < lane_cols; ++e) {
      operands[e / 2][e % 2] = convert(values[0][e]);
      operands[e / 2][2 + (e % 2)] = convert(values[1][e]);
    }
  }

  /// Picks column e of a token or mix from the results of those two mmas. A result has both tokens
  /// or mixes for its first column, and then both for its second.
  static __device__ float result(const float (&sums)[2][4], int which, int e) {
    return sums[e / 2][(e % 2 * 2) + which];
  }

  __device__ void fetch_weights() {
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      Pairs values;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const int mix = (tile * tile_mixes) + own(which);
        load_weights(values[which], args_.weight.data + (mix * args_.weight.stride) + weight_col(),
                     mix < mixes() ? remaining_ : 0, args_.weight.vectors);
      }
      to_operands(weights_[tile], values, [](float value) { return parts_of(value); });
    }
  }

  /// Fills the stage in shared memory, with one thread for each token.
  __device__ void fill(Stage& stage, int64_t first, int count) const {
    const auto place = static_cast<int>(threadIdx.x);
    if (place >= stage_tokens) return;
    const TokenRecords& records = args_.records;
    const int64_t token = first + min(place, count - 1);
    const float factor = __ldg(records.factor() + token);
    stage.tokens[place] = {stream_at<const T>(args_.x, token, stream_),
                           stream_at<const T>(args_.grad_x, token, stream_),
                           row_at<const T>(args_.grad_h_in, token),
                           stream_at<T>(args_.out_x, token, stream_),
                           __ldg(records.h_pre(stream_) + token),
                           factor,
                           __ldg(records.pull() + token),
                           unit_for(factor)};
    const float* dm = records.scaled_dm(0) + token;
    const int existing = place < count ? mixes() : 0;
#pragma unroll(usual_tiles* tile_mixes)
    for (int mix = 0; mix < tiles * tile_mixes; ++mix) {
      stage.dm[place][mix] = parts_of(mix < existing ? __ldg(dm + (mix * records.tokens)) : 0.0F);
    }
  }

  __device__ void fetch(Group& group, const Stage& stage, int first, int count) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Token& token = stage.tokens[first + own(which)];
      const int remaining = first + own(which) < count ? remaining_ : 0;
      const auto load = [&](const T* row, const Rows& tensor) {
        return C::load(row + col_, tensor.base != nullptr ? remaining : 0);
      };
      group.x[which] = C::load(token.x + col_, remaining);
      group.grad_x[which] = load(token.grad_x, args_.grad_x.tokens);
      group.grad_h_in[which] = load(token.grad_h_in, args_.grad_h_in);
    }
  }

  __device__ void write_streams(const Group& group, const Stage& stage, int first,
                                int count) const {
    float sums[2][4] = {};
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      if (!has_tile(tile)) break;
      const uint32_t* dm = &stage.dm[first + lane_row()][(tile * tile_mixes) + own(0)];
      mma_parts(sums[0], weights_[tile][0], dm[0], dm[1]);
      mma_parts(sums[1], weights_[tile][1], dm[0], dm[1]);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Token& token = stage.tokens[first + own(which)];
      float x[lane_cols];
      float grad_h_in[lane_cols];
      float grad_x[lane_cols];
      group.x[which].unpack(x);
      group.grad_h_in[which].unpack(grad_h_in);
      group.grad_x[which].unpack(grad_x);
#pragma unroll
      for (int e = 0; e < lane_cols; ++e) {
        const float through_m = fmaf(-token.pull, token.factor * x[e], result(sums, which, e));
        grad_x[e] = fmaf(token.unit, through_m, fmaf(token.h_pre, grad_h_in[e], grad_x[e]));
      }
      C::store(token.out_x + col_, first + own(which) < count ? remaining_ : 0, grad_x);
    }
  }

  /// Tensor cores truncate their sums, so each product starts from zero, and is then added to the
  /// totals with proper rounding.
  __device__ void add_to_weights(const Group& group, const Stage& stage, int first) {
    // A bfloat16 has no low part. We put it in both halves of a word, so that one mma multiplies it
    // by both parts of dm.
    constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16>;
    Pairs values;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      group.x[which].unpack(values[which]);
#pragma unroll
      for (float& value : values[which]) value *= stage.tokens[first + own(which)].unit;
    }
    uint32_t x[2][4];
    to_operands(x, values, [](float value) {
      return is_bfloat16 ? permute(__float_as_uint(value), 0, 0x3232) : parts_of(value);
    });
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      if (!has_tile(tile)) break;
      const int mix = (tile * tile_mixes) + lane_row();
      const uint32_t dm[2] = {stage.dm[first + own(0)][mix], stage.dm[first + own(1)][mix]};
      float sums[2][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (is_bfloat16) {
          mma_bfloat16(sums[half], x[half], dm[0], dm[1]);
        } else {
          mma_parts(sums[half], x[half], dm[0], dm[1]);
        }
      }
#pragma unroll
      for (int e = 0; e < lane_cols; ++e) {
        totals_[tile][0][e] += result(sums, 0, e);
        totals_[tile][1][e] += result(sums, 1, e);
      }
    }
  }

  __device__ void write_weights() const {
#pragma unroll
    for (int item = 0; item < 2 * tiles; ++item) {
      const int mix = (item / 2 * tile_mixes) + own(item % 2);
      if (mix >= mixes()) break;
      float* to = split_row(args_.out_weight, split_, mix) + weight_col();
      if (args_.out_weight_vectors) {
        ClippedVector<float, true>::store(to, remaining_, totals_[item / 2][item % 2]);
      } else {
        ClippedVector<float, false>::store(to, remaining_, totals_[item / 2][item % 2]);
      }
    }
  }

  const StreamGradientArgs& args_;
  int64_t split_;
  int64_t col_;
  int stream_;
  int remaining_;     ///< How many of the lane's columns exist.
  bool has_columns_;  ///< Whether any of the warp's columns exist.
  uint32_t weights_[tiles][2][4];
  Pairs totals_[tiles] = {};
};

template <class T, bool whole, int tiles>
__global__ void __launch_bounds__(stream_gradient_threads, tiles == usual_tiles ? 3 : 2)
    stream_gradients(const __grid_constant__ StreamGradientArgs args) {
  StreamGradient<T, whole, tiles>(args).run();
}

}  // namespace

Kernel<StreamGradientArgs> stream_gradient_kernel(DType dtype, bool vectors, int64_t mixes) {
  return with_float_type(dtype, [&]<class T>() {
    if (!vectors) return entry<stream_gradients<T, false, max_tiles>>();
    return mixes <= usual_tiles * tile_mixes ? entry<stream_gradients<T, true, usual_tiles>>()
                                             : entry<stream_gradients<T, true, max_tiles>>();
  });
}

}  // namespace tilewright::mhc::on_cuda
