// mx_matmul and the grouped products, on mma.sync. Weights go straight from memory to registers,
// one stage ahead of their use; activations pass through two stages of shared memory.
#include <algorithm>

#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"
#include "ops/mx/matmul/cuda/portable_tiles.h"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

template <int index>
struct Tile {
  static constexpr int tokens = portable_tiles[index].tokens;
  static constexpr int fragments = portable_tiles[index].fragments;
  static constexpr int rows = portable_tiles[index].rows();
  static constexpr int chunks = portable_tiles[index].chunks();
  static constexpr int stage_bytes = portable_tiles[index].stage_bytes();
  static constexpr int threads = PortableTile::warps * warp_size;

  template <MXFormat format>
  static constexpr int bound = portable_tiles[index].bound(format);
};

/// One run of each of two adjacent rows.
template <MXFormat format>
struct RunPair {
  using R = Run<format>;

  uint32_t words[2][R::words];
  uint32_t scales[2];  ///< A byte for each block.

  /// The fast path, for when both runs exist, and are whole and aligned.
  __device__ void load(const WeightRows& weights, const uint8_t* data, const uint8_t* scale) {
    using Scales = std::conditional_t<R::blocks == 1, uint8_t, uint16_t>;
    static_assert(sizeof(Scales) == R::blocks);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      load_vectors<R::words>(words[r], data + (r * weights.data.stride));
      scales[r] = __ldg(reinterpret_cast<const Scales*>(scale + (r * weights.scale.stride)));
    }
  }

  /// The path for edges and unaligned rows, which gives zeros for whatever does not exist. The
  /// zeros are written first, because a lane that wrote them after another lane had begun a load
  /// would make the warp wait for that load.
  __device__ void load_edge(const Factor& factor, const uint8_t* data, const uint8_t* scale,
                            int rows, int run) {
    const WeightRows& weights = factor.weights;
    constexpr int64_t block_size = R::block_size;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scales[r] = 0;
#pragma unroll
      for (int b = 0; b < R::blocks; ++b) {
        const int block = (run * R::blocks) + b;
        const auto elements = static_cast<int>(min(weights.k - (block * block_size), block_size));
        const bool exists = r < rows && elements > 0;
        const uint8_t* from = data + (r * weights.data.stride) + (4 * b * R::block_words);
        uint32_t* to = &words[r][b * R::block_words];
#pragma unroll
        for (int w = 0; w < R::block_words; ++w) to[w] = 0;
        if (exists && block >= factor.aligned_blocks) load_bytes(to, from, elements);
        if (exists && block < factor.aligned_blocks) load_vectors<R::block_words>(to, from);
        scales[r] |= (exists ? scale[(r * weights.scale.stride) + b] : 0) << (8 * b);
      }
    }
  }

 private:
  template <int count>
  static __device__ void load_vectors(uint32_t* to, const uint8_t* from) {
    if constexpr (count == 2) {
      const uint2 vector = __ldg(reinterpret_cast<const uint2*>(from));
      to[0] = vector.x;
      to[1] = vector.y;
    } else {
#pragma unroll
      for (int w = 0; w < count; w += 4) {
        const uint4 vector = __ldg(reinterpret_cast<const uint4*>(from) + (w / 4));
        to[w] = vector.x;
        to[w + 1] = vector.y;
        to[w + 2] = vector.z;
        to[w + 3] = vector.w;
      }
    }
  }

  /// Loads a block byte by byte. Each word enters at the end of `to` and shifts down, which keeps
  /// the indices constant without unrolling this rare loop.
  static __device__ void load_bytes(uint32_t* to, const uint8_t* from, int elements) {
    int bits = elements * R::bits;
#pragma unroll 1
    for (int w = 0; w < R::block_words; ++w, from += 4, bits -= 32) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) word |= 8 * i < bits ? uint32_t{from[i]} << (8 * i) : 0;
      // Clear the padding nibble, which could overflow to Inf under the block's scale.
      if (bits > 0 && bits < 32) word &= (1U << bits) - 1;
#pragma unroll
      for (int i = 1; i < R::block_words; ++i) to[i - 1] = to[i];
      to[R::block_words - 1] = word;
    }
  }
};

/// Copies activations to shared memory, as [panel][token][8 units of 16 bytes]. A token's units are
/// swizzled, so that `load_matrices` has no bank conflicts.
template <class T>
class Activations {
 public:
  __device__ Activations(const PortableArgs& args, const Band& band) {
#pragma unroll
    for (int t = 0; t < T::tokens; t += tokens_at_once) {
      const int place = t + static_cast<int>(threadIdx.x / 8 % tokens_at_once);
      int token = place < band.count ? static_cast<int>(band.first) + place : -1;
      if (token >= 0 && args.sources != nullptr) {
        const int row = row_of_token(token, args.terms);
        token += (args.sources[row] - row) * args.terms;
      }
      units_[t / tokens_at_once] = (8 * token) + static_cast<int>(threadIdx.x % 8);
    }
  }

  __device__ void copy(const PortableArgs& args, int stage, uint32_t target) const {
    const auto thread = static_cast<int>(threadIdx.x);
    target += (thread ^ (thread / 8 % 8)) * vector_bytes;
#pragma unroll
    for (int s = 0; s < 2 * T::chunks; s += panels_at_once) {
      const int panel = (stage * 2 * T::chunks) + s + (thread / 8 / tokens_at_once);
      const uint4* source =
          static_cast<const uint4*>(args.panels) + (int64_t{panel} * args.panel_tokens * 8);
#pragma unroll
      for (int t = 0; t < T::tokens; t += tokens_at_once) {
        const int unit = units_[t / tokens_at_once];
        copy_vector_async(target + (((s * T::tokens) + t) * panel_bytes), source + unit,
                          unit >= 0 && panel < 2 * args.chunks);
      }
    }
  }

 private:
  static constexpr int tokens_at_once = std::min(T::tokens, T::threads / 8);
  static constexpr int panels_at_once = T::threads / 8 / tokens_at_once;
  static_assert(2 * T::chunks % panels_at_once == 0);

  /// The units that this thread copies from every panel. A negative entry means none.
  int units_[T::tokens / tokens_at_once];
};

/// `activations` is the address of the chunk's two panels.
template <class T, MXFormat format>
__device__ void multiply_chunk(float (&sums)[T::fragments][T::tokens / 2],
                               const RunPair<format> (&weights)[T::fragments],
                               uint32_t activations) {
  ExactDecoder<format> decoders[T::fragments];
#pragma unroll
  for (int r = 0; r < T::fragments; ++r) decoders[r].set_scales(weights[r].scales);

  // A lane reads two places in each token's swizzled bytes, and the rest of each address is a
  // constant. Pinning the two places stops the compiler from regrouping these sums, so that it puts
  // the constants into the instructions.
  const int lane = lane_number();
  uint32_t places[2];
  places[0] = activations + (lane % 8 * panel_bytes) + (((lane / 8) ^ (lane % 8)) * vector_bytes);
  places[1] = places[0] ^ (4 * vector_bytes);
  pin(places);
#pragma unroll
  for (int octet = 0; octet < 4; ++octet) {
    uint32_t a[T::fragments][2][4];
#pragma unroll
    for (int r = 0; r < T::fragments; ++r) decoders[r].decode(a[r], weights[r].words, octet);
    const uint32_t first = places[octet % 2] + (octet / 2 * T::tokens * panel_bytes);
#pragma unroll
    for (int token = 0; token < T::tokens; token += 8) {
      uint32_t b[4];
      load_matrices(b, first + (token * panel_bytes));
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int r = 0; r < T::fragments; ++r) {
          mma_bfloat16(&sums[r][token / 2], a[r][step], b[2 * step], b[(2 * step) + 1]);
        }
      }
    }
  }
}

/// What a block computes.
struct Task {
  Band band;
  uint32_t row_tile;
  int factor;
  int part;  ///< Which part of split-K.
};

template <class T>
__device__ Task task_of(const PortableArgs& args) {
  const uint32_t twin = args.has_two_factors ? 1 : 0;
  const auto factor = static_cast<int>(blockIdx.x & twin);
  const auto part = static_cast<int>((blockIdx.x >> twin) % args.split_k);
  const uint32_t tile = (blockIdx.x >> twin) / args.split_k;
  const auto row_tiles = static_cast<uint32_t>(ceil_div(args.factors[0].weights.n, T::rows));

  // Bands are not numbered in strips, because spare blocks would then lie among the busy ones, and
  // crowd those onto few multiprocessors.
  if (args.bands != nullptr) return {args.bands[tile / row_tiles], tile % row_tiles, factor, part};
  const TilePosition at = tile_position(tile, row_tiles, (args.tokens + T::tokens - 1) / T::tokens);
  const int first = static_cast<int>(at.token_tile) * T::tokens;
  return {{first, min(args.tokens - first, T::tokens), 0}, at.row_tile, factor, part};
}

template <class T>
__device__ int64_t first_row_of(const Task& task) {
  const uint32_t in_tile = (threadIdx.x / warp_size * 16 * T::fragments) + (lane_number() / 4 * 2);
  return (int64_t{task.row_tile} * T::rows) + in_tile;
}

/// Applies the activations' tensor scales, and then the weights'. Multiplying the two scales first
/// could overflow or underflow where the result does not.
template <class T, MXFormat format>
__device__ void apply_tensor_scales(const PortableArgs& args, const Task& task,
                                    float (&sums)[T::fragments][T::tokens / 2]) {
  const Band& band = task.band;
  if (band.group == Band::no_group || args.chunks == 0) return;  // Empty sums stay zero.
  if (args.token_scales.data != nullptr) {
#pragma unroll
    for (int t = 0; t < T::tokens / 4; ++t) {
      const int place = (t / 2 * 8) + (lane_number() % 4 * 2) + (t % 2);
      const float scale = args.token_scales.of(band.first + min(place, band.count - 1));
#pragma unroll
      for (int i = 0; i < 2 * T::fragments; ++i) {
        sums[i / 2][(t / 2 * 4) + (i % 2 * 2) + (t % 2)] *= scale;
      }
    }
  }

  if constexpr (describe(format).has_tensor_scale) {
    const Factor& factor = args.factors[task.factor];
#pragma unroll
    for (int i = 0; i < 2 * T::fragments; ++i) {
      const int64_t row = first_row_of<T>(task) + (i / 2 * 16) + (i % 2);
      const float scale = ExactDecoder<format>::left_out *
                          factor.tensor_scales.of(min(row, factor.weights.n - 1), band.group);
#pragma unroll
      for (int t = 0; t < T::tokens / 4; ++t) {
        sums[i / 2][(t / 2 * 4) + (i % 2 * 2) + (t % 2)] *= scale;
      }
    }
  } else {
    static_assert(ExactDecoder<format>::left_out == 1);
  }
}

template <class T>
__device__ void write_sums(const PortableArgs& args, const Task& task,
                           float (&sums)[T::fragments][T::tokens / 2]) {
  const Band& band = task.band;
  const Result& result = args.factors[task.factor].result;
  const int64_t n = args.factors[0].weights.n;
  const int place = lane_number() % 4 * 2;
  const int token = static_cast<int>(band.first) + place;
  const uint64_t biased = first_terms_from(token, args.terms);
#pragma unroll
  for (int r = 0; r < T::fragments; ++r) {
    const int64_t row = first_row_of<T>(task) + (16 * r);
    if (row >= n) return;
    if (band.group != Band::no_group && task.part == 0) {
      const float bias[2] = {bias_of(result.bias, row, band.group),
                             bias_of(result.bias, min(row + 1, n - 1), band.group)};
#pragma unroll
      for (int i = 0; i < T::tokens / 2; ++i) {
        if ((biased >> ((i / 4 * 8) + (i % 2)) & 1) != 0) sums[r][i] += bias[i / 2 % 2];
      }
    }
    store_sums(result,
               {(int64_t{task.part} * args.tokens) + token, row, band.count - place, row + 1 < n},
               sums[r]);
  }
}

template <class T, MXFormat format>
__global__ void __launch_bounds__(T::threads, blocks_up_to<T::threads, T::template bound<format>>)
    multiply(const __grid_constant__ PortableArgs args) {
  const Task task = task_of<T>(args);
  const Band& band = task.band;
  if (band.count == 0) return;
  const Factor& factor = args.factors[task.factor];
  const int64_t n = args.factors[0].weights.n;
  const int lane = lane_number();
  const int part = task.part;
  const int64_t first_row = first_row_of<T>(task);
  const bool has_group = band.group != Band::no_group;
  const uint32_t stages = has_group ? (args.chunks + T::chunks - 1) / T::chunks : 0;
  const auto first_stage = static_cast<int>(stages * part / args.split_k);
  const auto end_stage = static_cast<int>(stages * (part + 1) / args.split_k);

  using Stage = RunPair<format>[T::chunks][T::fragments];
  constexpr int run_bytes = 4 * Run<format>::words;
  constexpr int run_scales = Run<format>::blocks;
  const WeightRows& all = factor.weights;
  const auto rows = static_cast<int>(min(n - first_row, int64_t{T::rows}));
  const uint8_t* row_data =
      all.data.first + (band.group * factor.strides.data) + (first_row * all.data.stride);
  const uint8_t* row_scale =
      all.scale.first + (band.group * factor.strides.scale) + (first_row * all.scale.stride);
  const Activations<T> activations(args, band);

  const auto buffer = [&](int stage) { return dynamic_shared() + (stage % 2 * T::stage_bytes); };
  const auto fetch = [&](Stage& weights, int stage) {
    const int run = (stage * T::chunks * 4) | (lane % 4);
    const uint8_t* data = row_data + (int64_t{run} * run_bytes);
    const uint8_t* scale = row_scale + (int64_t{run} * run_scales);
    const auto for_each_pair = [&](auto load) {
#pragma unroll
      for (int i = 0; i < T::chunks * T::fragments; ++i) {
        const int row = i % T::fragments * 16;
        const int ahead = i / T::fragments * 4;
        load(weights[ahead / 4][row / 16], data + (row * all.data.stride) + (ahead * run_bytes),
             scale + (row * all.scale.stride) + (ahead * run_scales), rows - row, run + ahead);
      }
    };
    if (stage >= end_stage) return;
    if (rows >= (16 * T::fragments) - 14 && run + (4 * T::chunks) - 4 < factor.aligned_runs) {
      for_each_pair(
          [&](auto& pair, auto* from, auto* scales, int, int) { pair.load(all, from, scales); });
    } else {
      for_each_pair([&](auto& pair, auto... place) { pair.load_edge(factor, place...); });
    }
    activations.copy(args, stage, buffer(stage));
  };

  float sums[T::fragments][T::tokens / 2] = {};
  Stage next = {};
  fetch(next, first_stage);
#pragma unroll 1
  for (int stage = first_stage; stage < end_stage; ++stage) {
    Stage weights;
    memcpy(weights, next, sizeof next);
    wait_for_copies();
    __syncthreads();  // Now this stage has arrived, and every warp is done with the other buffer.
    fetch(next, stage + 1);
    if (rows + (lane / 4 * 2) <= 0) continue;  // The whole warp lies past the last row.
#pragma unroll
    for (int c = 0; c < T::chunks; ++c) {
      if (c > 0 && (stage * T::chunks) + c >= args.chunks) break;
      multiply_chunk<T>(sums, weights[c], buffer(stage) + (c * 2 * T::tokens * panel_bytes));
    }
  }

  // Working the task out again lets the loop above use its registers.
  const Task again = task_of<T>(args);
  apply_tensor_scales<T, format>(args, again, sums);
  write_sums<T>(args, again, sums);
}

template <MXFormat format, int index = 0>
Kernel<PortableArgs> kernel_for(int tile) {
  if constexpr (index + 1 < std::ssize(portable_tiles)) {
    if (tile > index) return kernel_for<format, index + 1>(tile);
  }
  return entry<multiply<Tile<index>, format>>();
}

}  // namespace

Kernel<PortableArgs> portable_kernel(MXFormat format, int tile) {
  return with_format(format, [&]<MXFormat weights>() { return kernel_for<weights>(tile); });
}

}  // namespace tilewright::mx::on_cuda
