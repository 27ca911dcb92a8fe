// mhc_pre's projection on a GPU: the streams times the weight, on tensor cores. pre_cuda_kernels.h
// defines steps, stages, rounds and splits.
//
// The weight is the mma's A operand: rows 0 to 7 are the high parts of 8 mixes, and rows 8 to 15
// their low parts. Tokens are the columns of B. The order within K does not matter, so a lane feeds
// the mma four consecutive columns of its token straight from its loads, and the weight is arranged
// in shared memory to match.
#include "ops/mhc/cuda/stream_packs.cuh"
#include "ops/mhc/post/cuda/post_arithmetic.cuh"
#include "ops/mhc/pre/cuda/bfloat16_parts.cuh"
#include "ops/mhc/pre/cuda/pre_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

constexpr int group_tokens = 8;
constexpr int warp_groups = 2;
constexpr int warp_tokens = warp_groups * group_tokens;
static_assert(project_threads / warp_size * warp_tokens == project_tokens);

template <class C>
class Projection {
 public:
  __device__ explicit Projection(const ProjectArgs& args) : args_(args) {
    const auto [unit, mix_group] = divide(blockIdx.x, args.mix_groups);
    const auto [tile, split] = divide(unit, args.splits);
    split_ = split;
    first_token_ = tile * project_tokens;
    tokens_ = static_cast<int>(min(args.tokens - first_token_, int64_t{project_tokens}));
    first_mix_ = static_cast<int>(mix_group) * project_mixes;
    width_ = static_cast<int>(min(args.width - first_col(), args.split_width));
    weight_ = args.weight.data + (mix_of(0) * args.weight.stride) + first_col();
#pragma unroll
    for (int group = 0; group < warp_groups; ++group) {  // spare lanes repeat the last token
      const int token = min(token_of(group, lane_row()), tokens_ - 1);
      x_[group] = stream_at<const T>(args.x, first_token_ + token) + first_col();
    }
  }

  __device__ void run() {
    auto& buffers = block_shared<Fragments[2]>();
    const int round_steps = args_.streams << args_.round_shift;
    int buffer = 0;
#pragma unroll 1
    for (int col = 0; col < width_; col += step_cols << args_.round_shift) {
#pragma unroll 1
      for (int step = 0; step < round_steps; step += stage_steps) {
        Weights weights;
        fetch(weights, col, step);
        if constexpr (C::is_whole) {
          if (step == 0 && args_.post.tokens > 0) post(col);
        }
        Packs packs;
        fetch(packs, col, step);
        share(weights, buffers[buffer]);
        __syncthreads();
        if (token_of(0, 0) < tokens_) multiply(buffers[buffer], packs, round_steps - step);
        buffer ^= 1;
      }
    }
    write();
  }

 private:
  using T = typename C::Element;
  static constexpr int step_cols = step_vectors * C::size;

  /// A *slab* is the columns that one mma sums over. A separate warp fetches the weights for each
  /// slab of a stage.
  static constexpr int step_slabs = C::size / 4;
  static constexpr int stage_slabs = stage_steps * step_slabs;
  static_assert(stage_slabs <= project_threads / warp_size);

  using Weights = float[usual_tiles][4];
  using Packs = typename C::Pack[stage_steps][warp_groups];
  using Fragments = uint4[stage_slabs][usual_tiles][warp_size];

  static __device__ int warp() { return static_cast<int>(threadIdx.x / warp_size); }
  static __device__ int lane_row() { return lane_number() / step_vectors; }
  static __device__ int lane_col() { return lane_number() % step_vectors; }

  /// A token's number within the block.
  static __device__ int token_of(int group, int member) {
    return (warp() * warp_tokens) + (group * group_tokens) + member;
  }

  __device__ int mix_of(int tile) const { return first_mix_ + (tile * tile_mixes) + lane_row(); }

  __device__ int64_t first_col() const { return split_ * args_.split_width; }

  /// Where a step lies. `col` counts from the split's first column.
  struct Place {
    int stream;
    int col;
    int remaining;
  };

  __device__ Place place_of(int round_col, int step, int offset) const {
    const int stream = step >> args_.round_shift;
    const int col = round_col + ((step - (stream << args_.round_shift)) * step_cols) + offset;
    return {stream, col, stream < args_.streams ? width_ - col : 0};
  }

  /// Which group of four columns within its step this thread fetches from the weight.
  static __device__ int weight_quad() { return (warp() % step_slabs * step_vectors) + lane_col(); }

  __device__ void fetch(Weights& weights, int round_col, int first_step) const {
    const Place place = place_of(round_col, first_step + (warp() / step_slabs), 4 * weight_quad());
    const float* column = weight_ + (place.stream * args_.width) + place.col;
#pragma unroll
    for (int tile = 0; tile < usual_tiles; ++tile) {
      const bool exists = warp() < stage_slabs && mix_of(tile) < args_.mixes;
      load_weights(weights[tile], column + (tile * tile_mixes * args_.weight.stride),
                   exists ? place.remaining : 0, args_.weight.vectors);
    }
  }

  /// Splits the weights into parts, and stores them in shared memory for the lane that holds the
  /// same columns of the streams.
  static __device__ void share(const Weights& weights, Fragments& fragments) {
    if (warp() >= stage_slabs) return;
    const int slab = (warp() / step_slabs * step_slabs) + (weight_quad() % step_slabs);
    const int lane = (lane_row() * step_vectors) + (weight_quad() / step_slabs);
#pragma unroll
    for (int tile = 0; tile < usual_tiles; ++tile) {
      const PairParts first = parts_of_pair(weights[tile][0], weights[tile][1]);
      const PairParts second = parts_of_pair(weights[tile][2], weights[tile][3]);
      fragments[slab][tile][lane] = {first.high, first.low, second.high, second.low};
    }
  }

  __device__ void fetch(Packs& packs, int round_col, int first_step) const {
#pragma unroll
    for (int step = 0; step < stage_steps; ++step) {
      const Place place = place_of(round_col, first_step + step, lane_col() * C::size);
#pragma unroll
      for (int group = 0; group < warp_groups; ++group) {
        packs[step][group] = C::load(x_[group] + (place.stream * args_.x.stride) + place.col,
                                     token_of(group, 0) < tokens_ ? place.remaining : 0);
      }
    }
  }

  /// Runs the post step on one round of the block's tokens. The projection then finds the new
  /// streams in the cache.
  __device__ void post(int round_col) const {
    const int shift = args_.round_shift + 2;
    static_assert(step_vectors == 1 << 2);
#pragma unroll 1
    for (int item = static_cast<int>(threadIdx.x); item < tokens_ << shift;
         item += project_threads) {
      const int token = item >> shift;
      const int col = round_col + ((item - (token << shift)) * C::size);
      if (col >= width_) continue;
      post_columns<typename C::Pack, fused_post_streams>(args_.post, first_token_ + token,
                                                         first_col() + col);
    }
    __syncthreads();
  }

  /// Tensor cores truncate their sums, so each stage starts from zero, and is then added to the
  /// totals with proper rounding.
  __device__ void multiply(const Fragments& fragments, const Packs& packs, int steps) {
    float sums[warp_groups][usual_tiles][4] = {};
    float squares[warp_groups] = {};
#pragma unroll
    for (int slab = 0; slab < stage_slabs; ++slab) {
      // Without this branch, ptxas converts float16 far ahead, and spills.
      if (slab >= step_slabs && slab / step_slabs >= steps) break;
      const int word = 2 * (slab % step_slabs);
      PairParts x[warp_groups][2];
#pragma unroll
      for (int group = 0; group < warp_groups; ++group) {
        const auto& pack = packs[slab / step_slabs][group];
        float values[C::size];
        pack.unpack(values);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const float first = values[2 * (word + pair)];
          const float second = values[(2 * (word + pair)) + 1];
          squares[group] = fmaf(first, first, fmaf(second, second, squares[group]));
          x[group][pair] =
              is_bfloat16 ? PairParts{pack.words[word + pair], 0} : parts_of_pair(first, second);
        }
      }
#pragma unroll
      for (int tile = 0; tile < usual_tiles; ++tile) {
        const uint4 fragment = fragments[slab][tile][lane_number()];
        const uint32_t weights[4] = {fragment.x, fragment.y, fragment.z, fragment.w};
#pragma unroll
        for (int group = 0; group < warp_groups; ++group) {
          mma_bfloat16(sums[group][tile], weights, x[group][0].high, x[group][1].high);
          if constexpr (!is_bfloat16) {
            mma_bfloat16(sums[group][tile], weights, x[group][0].low, x[group][1].low);
          }
        }
      }
    }
#pragma unroll
    for (int group = 0; group < warp_groups; ++group) {
      squares_[group] += squares[group];
#pragma unroll
      for (int tile = 0; tile < usual_tiles; ++tile) {
        totals_[group][tile][0] += sums[group][tile][0] + sums[group][tile][2];
        totals_[group][tile][1] += sums[group][tile][1] + sums[group][tile][3];
      }
    }
  }

  __device__ void write() const {
    const auto put = [&](int token, int mix, float sum) {
      if (token >= tokens_) return;
      const int64_t row = ((first_token_ + token) * args_.splits.value) + split_;
      args_.partials[(row * (args_.mixes + 1)) + mix] = sum;
    };
#pragma unroll
    for (int group = 0; group < warp_groups; ++group) {
      const float squares = lane_sum(squares_[group], step_vectors);
      if (first_mix_ == 0 && lane_col() == 0)
        put(token_of(group, lane_row()), args_.mixes, squares);
#pragma unroll
      for (int tile = 0; tile < usual_tiles; ++tile) {
        if (mix_of(tile) >= args_.mixes) continue;
        put(token_of(group, 2 * lane_col()), mix_of(tile), totals_[group][tile][0]);
        put(token_of(group, (2 * lane_col()) + 1), mix_of(tile), totals_[group][tile][1]);
      }
    }
  }

  static constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16>;

  const ProjectArgs& args_;
  int64_t split_;
  int64_t first_token_;
  int tokens_;
  int first_mix_;
  int width_;
  const float* weight_;
  const T* x_[warp_groups];
  /// The lane has one mix of each tile, for two tokens of each group.
  float totals_[warp_groups][usual_tiles][2] = {};
  float squares_[warp_groups] = {};
};

template <class C>
__global__ void __launch_bounds__(project_threads, C::is_whole ? 2 : 1)
    project(const __grid_constant__ ProjectArgs args) {
  Projection<C>(args).run();
}

}  // namespace

Kernel<ProjectArgs> project_kernel(DType dtype, bool vectors) {
  return with_clipped_vector(dtype, vectors, [&]<class C>() { return entry<project<C>>(); });
}

}  // namespace tilewright::mhc::on_cuda
