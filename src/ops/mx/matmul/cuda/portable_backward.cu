// The backward product, out = grad * weights, on mma.sync.
//
// As in the forward product, the result is computed transposed, and weights are the A operand,
// decoded in registers. But this sum runs across the weights' rows, so tensor cores need pairs of
// elements from two rows. A transposing load of the stored bytes brings just that: each half of a
// lane's word holds the same few columns of one of two rows. The gradient is the B operand as it
// lies in memory.
#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/backward_loader.cuh"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// A *slice* is the rows of weights that one load of four matrices covers: two steps of mma.
constexpr int slice_rows = 32;
constexpr int stage_slices = BackwardTile::depth / slice_rows;

/// A slice as the A operand: [step][fragment][word].
using Slice = uint32_t[2][2][4];

/// A lane sums four columns, for two adjacent tokens out of every eight. Column c of token 8 i + t
/// is [c / 2][4 i + 2 (c % 2) + t].
template <class L>
using Sums = float[2][L::tokens / 2];

__device__ int warp_number() { return static_cast<int>(threadIdx.x / warp_size); }

/// The factors of a stage's scales, for one warp's columns. Eight lanes need each pair of rows'
/// factors, or four if a run has two blocks, so one lane computes them and the others fetch them.
template <class L>
class StageFactors {
 public:
  __device__ StageFactors(const BackwardArgs& args, const BackwardTask& task) {
    const int block = (warp_number() * blocks) + (lane_number() / block_lanes);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = (lane_number() % block_lanes * 2) + r;
      const int skew = ScaleLoader<L>::skew_of(ScaleLoader<L>::first_of(args, task, row));
      places_[r] = L::scales_at + (row * row_pitch) + skew + block;
    }
  }

  /// Returns whether any of the stage's scales needs its second factor.
  __device__ bool load(uint32_t stage) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < blocks; ++i) {
      const uint32_t rows = stage + (i * 2 * block_lanes * row_pitch);
      const uint32_t low = load_shared_byte(rows + places_[0]);
      const uint32_t high = load_shared_byte(rows + places_[1]);
      own_[i] = RunScales<L::format>::of_two(low, high);
      largest = max(low, high);
    }
    if constexpr (may_need_second) {
      static_assert(blocks == 1);
      return __any_sync(all_lanes, largest > RunScales<L::format>::largest_plain_scale);
    } else {
      return false;
    }
  }

  // These two return the factors of the lane's two rows among rows 8 * `matrix` onwards.
  __device__ uint32_t first(int matrix) const {
    return fetch(own_[blocks > 1 ? 4 * matrix / block_lanes : 0].first, matrix);
  }
  __device__ uint32_t second(int matrix) const { return fetch(own_[0].second, matrix); }

 private:
  /// A format that leaves a factor out has a constant second factor, which the sums make up.
  static constexpr bool may_need_second = RunScales<L::format>::left_out == 1;

  static constexpr int blocks = Run<L::format>::blocks;
  static constexpr int block_lanes = warp_size / blocks;
  static constexpr int row_pitch = 4 * L::scale_words;
  static_assert(BackwardTile::depth == 2 * warp_size);

  static __device__ uint32_t fetch(uint32_t factor, int matrix) {
    const int lane = lane_number();
    const int holder = (lane / block_lanes * block_lanes) + (4 * matrix % block_lanes) + (lane % 4);
    return __shfl_sync(all_lanes, factor, holder);
  }

  uint32_t places_[2];
  ScaleFactors own_[blocks];
};

template <class L>
__device__ void decode_slice(Slice& a, const StageFactors<L>& factors, uint32_t stage, int slice,
                             bool with_second) {
  constexpr MXFormat format = L::format;
  constexpr int units = Run<format>::words / 4;
  uint32_t words[units][4];
#pragma unroll
  for (int u = 0; u < units; ++u) {
    const uint32_t place = swizzled_unit(lane_number(), (warp_number() * units) + u, L::row_bytes);
    load_transposed_matrices(words[u],
                             stage + place + L::weights_at + (slice * slice_rows * L::row_bytes));
  }
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    const uint32_t first = factors.first((4 * slice) + matrix);
    const uint32_t second = with_second ? factors.second((4 * slice) + matrix) : 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      uint32_t pair;
      if constexpr (units == 1) {
        pair = tiny_pair<format>(&words[0][matrix], c);
      } else {
        pair = tiny_bytes<format>(words[c / 2][matrix] << (c % 2 == 0 ? 8 : 0));
      }
      pair = multiply_bfloat16_pairs(pair, first);
      if (with_second) pair = multiply_bfloat16_pairs(pair, second);
      a[matrix / 2][c / 2][(matrix % 2 * 2) + (c % 2)] = pair;
    }
  }
}

/// Multiplies one slice by the first or the second `half` of the tile's tokens.
template <class L>
__device__ void multiply_slice(Sums<L>& sums, const Slice& a, uint32_t stage, int slice, int half) {
  // Pinning the lane's place makes the compiler put each token's offset into the instruction.
  const int lane = lane_number();
  uint32_t place = stage + swizzled_unit(lane % 8, (4 * slice) + (lane / 8), panel_bytes);
  pin(place);
#pragma unroll
  for (int t = 0; t < L::tokens / 2; t += 8) {
    const int token = (half * L::tokens / 2) + t;
    uint32_t b[4];
    load_matrices(b, place + (token * panel_bytes));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      mma_bfloat16(&sums[i % 2][token / 2], a[i / 2][i % 2], b[i / 2 * 2], b[(i / 2 * 2) + 1]);
    }
  }
}

/// The stage is decoded during the products of the first half of the tokens. No branch may lie
/// among those, or the compiler could not interleave the two.
template <class L>
__device__ void multiply_stage(Sums<L>& sums, StageFactors<L>& factors, uint32_t stage,
                               int tokens) {
  Slice a[stage_slices];
  const auto start = [&](bool with_second) {
#pragma unroll
    for (int slice = 0; slice < stage_slices; ++slice) {
      decode_slice<L>(a[slice], factors, stage, slice, with_second);
      multiply_slice<L>(sums, a[slice], stage, slice, 0);
    }
  };
  if (__builtin_expect(factors.load(stage), false)) {
    start(true);
  } else {
    start(false);
  }
  if (tokens <= L::tokens / 2) return;
#pragma unroll
  for (int slice = 0; slice < stage_slices; ++slice) {
    multiply_slice<L>(sums, a[slice], stage, slice, 1);
  }
}

template <class L, class Update>
__device__ void update_all(Sums<L>& sums, Update update) {
#pragma unroll
  for (int i = 0; i < L::tokens; ++i) sums[i % 2][i / 2] = update(sums[i % 2][i / 2]);
}

__device__ int64_t first_column_of(const BackwardTask& task) {
  return (task.column_tile * BackwardTile::columns) + (warp_number() * run_size);
}

/// Sums the block's part of N, once for each term of the gradient. The smallest term goes first, so
/// that the others' sums do not truncate it away.
template <class L>
__device__ void accumulate(Sums<L>& sums, const BackwardArgs& args, const BackwardTask& task) {
  constexpr int ahead = BackwardTile::stages - 1;
  constexpr int depth = BackwardTile::depth;
  const int64_t first_row = int64_t{task.part} * args.part_stages * depth;
  const auto stages =
      static_cast<int>(min(ceil_div(args.weights.n - first_row, depth), int64_t{args.part_stages}));
  const auto last_rows = static_cast<int>(
      min(args.weights.n - first_row - (int64_t{stages - 1} * depth), int64_t{depth}));

  // A warp past the last column only copies. The shuffle shows the compiler that its lanes agree.
  const int tokens =
      __shfl_sync(all_lanes, first_column_of(task) < args.weights.k ? task.band.count : 0, 0);

  GradLoader<L> grad(args, task);
  WeightLoader<L> weights(args, task);
  ScaleLoader<L> scales(args, task);
  StageFactors<L> factors(args, task);
  const auto advance = [&](int64_t rows) {
    weights.advance(args, rows);
    scales.advance(args, rows);
    grad.advance(rows);
  };
  advance(first_row);

  const uint32_t ring = dynamic_shared();
  uint32_t stage = ring;
#pragma unroll 1
  for (int term = args.terms - 1;; --term) {
#pragma unroll 1
    for (int turn = 0; turn < stages + ahead; ++turn) {
      // After the barrier, the oldest stage has arrived, and every warp is done with `stage`.
      wait_for_copy_groups<ahead - 1>();
      __syncthreads();
      if (turn < stages) {
        const int rows = turn + 1 < stages ? depth : last_rows;
        weights.copy(args, stage, rows);
        scales.copy(stage, rows);
        grad.copy(stage, rows);
        advance(depth);
      }
      commit_copies();
      stage = stage == ring + (ahead * L::stage_bytes) ? ring : stage + L::stage_bytes;
      if (turn >= ahead && tokens > 0) multiply_stage<L>(sums, factors, stage, tokens);
    }
    if (term == 0) return;
    advance(-int64_t{stages} * depth);
    grad.advance(-args.term_stride);

    // A later term is often zero, which an infinite weight turns into NaN. Any true NaN arises
    // again from the first term.
    update_all<L>(sums, [](float sum) { return isnan(sum) ? 0.0F : sum; });
  }
}

/// A lane's columns are adjacent with 4-bit weights, and two pairs 16 apart with 8-bit weights.
template <class L, class Out>
__device__ void write_sums(const Sums<L>& sums, const BackwardArgs& args,
                           const BackwardTask& task) {
  constexpr int adjacent = Run<L::format>::bits == 4 ? 4 : 2;
  const int place = lane_number() % 4 * 2;
  const int64_t column = first_column_of(task) + (lane_number() / 4 * adjacent);
  const int64_t columns_left = round_up(args.weights.k, result_unit) - column;
  if (columns_left <= 0) return;
  const int64_t row = (args.out_in_slots ? task.first_slot : task.band.first) + place;
  Out* first = static_cast<Out*>(args.out) + (task.part * args.part_stride) +
               (row * args.out_stride) + column;
#pragma unroll
  for (int i = 0; i < L::tokens / 4; ++i) {
    const int token = (i / 2 * 8) + (i % 2);
    if (token >= task.band.count - place) return;
    const int at = (i / 2 * 4) + (i % 2);
    Out* to = first + (token * args.out_stride);
    if constexpr (adjacent == 4) {
      Pack<Out, 4>::store(to, {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]});
    } else {
      store_pair(to, sums[0][at], sums[0][at + 2]);
      if (columns_left > 16) store_pair(to + 16, sums[1][at], sums[1][at + 2]);
    }
  }
}

/// Blocks that run together share a band's gradient, and spare bands come last.
template <class L>
__device__ BackwardTask task_of(const BackwardArgs& args) {
  const Division tile = divide(blockIdx.x, args.tiles_across);
  const auto number = static_cast<uint32_t>(tile.quotient);
  const uint32_t band = number / args.parts;
  return {args.bands[band], int64_t{band} * L::tokens, tile.remainder,
          static_cast<int>(number % args.parts)};
}

template <class L>
__global__ void __launch_bounds__(BackwardTile::threads,
                                  blocks_up_to<BackwardTile::threads, L::bound>)
    multiply_by_weights(const __grid_constant__ BackwardArgs args) {
  const BackwardTask task = task_of<L>(args);
  if (task.band.count == 0) return;

  Sums<L> sums = {};
  if (task.band.group != Band::no_group && args.weights.n > 0) {  // Empty sums stay zero.
    accumulate<L>(sums, args, task);
    if constexpr (describe(L::format).has_tensor_scale) {
      const TensorScales& scales = args.tensor_scales;
      const float scale = scales.data != nullptr ? scales.of(0, task.band.group) : 1;
      update_all<L>(sums, [&](float sum) { return sum * RunScales<L::format>::left_out * scale; });
    } else {
      static_assert(RunScales<L::format>::left_out == 1);
    }
  }

  // Working the task out again lets the loop above use its registers.
  const BackwardTask again = task_of<L>(args);
  if (args.out_dtype == DType::bfloat16) {
    write_sums<L, BFloat16>(sums, args, again);
  } else if (args.out_dtype == DType::float16) {
    write_sums<L, Half>(sums, args, again);
  } else {
    write_sums<L, float>(sums, args, again);
  }
}

}  // namespace

Kernel<BackwardArgs> backward_kernel(MXFormat format, int tile_tokens) {
  return with_format(format, [&]<MXFormat weights>() {
    return tile_tokens == narrow_backward_tile.tokens
               ? entry<multiply_by_weights<BackwardLayout<narrow_backward_tile.tokens, weights>>>()
               : entry<multiply_by_weights<BackwardLayout<wide_backward_tile.tokens, weights>>>();
  });
}

}  // namespace tilewright::mx::on_cuda
