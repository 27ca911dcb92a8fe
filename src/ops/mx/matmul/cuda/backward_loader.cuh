// Copies the backward product's stages to shared memory, without passing through registers.
//
// Rows of the gradient and of the weights are cut into *units* of 16 bytes. Unit u of row r goes to
// place u ^ (r % 8) of its row, so that loading matrices has no bank conflicts. Whatever lies
// outside an operand becomes zero. Each loader points at one stage, and `advance` moves it along N.
// Its `copy` takes the stage's place in shared memory, and how many rows of weights exist there.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mx/matmul/cuda/backward_kernel_args.h"

namespace tilewright::mx::on_cuda {

/// A tile's sizes for one format, as constants that device code can use.
template <int tile_tokens, MXFormat weights>
struct BackwardLayout {
  static constexpr MXFormat format = weights;
  static constexpr int tokens = tile_tokens;
  static constexpr int bound = backward_tile_for(tokens).bound;
  static constexpr int row_bytes = BackwardTile::row_bytes(format);
  static constexpr int row_scales = BackwardTile::row_scales(format);
  static constexpr int scale_words = BackwardTile::scale_words(format);
  static constexpr int weights_at = backward_tile_for(tokens).weights_at();
  static constexpr int scales_at = backward_tile_for(tokens).scales_at(format);
  static constexpr int stage_bytes = backward_tile_for(tokens).stage_bytes(format);

  static_assert(stage_bytes % panel_bytes == 0, "a swizzled place must not carry into the stage's");
};

/// What a block computes.
struct BackwardTask {
  Band band;
  int64_t first_slot;
  int64_t column_tile;
  int part;
};

/// Returns where a unit lies, from the start of rows that are `row_bytes` long.
__device__ inline uint32_t swizzled_unit(int row, int unit, int row_bytes) {
  return (row * row_bytes) + ((unit ^ (row % 8)) * cuda::vector_bytes);
}

/// Returns how many of the first `bytes` fall in word `word`.
__device__ inline int bytes_in_word(int bytes, int word) {
  return min(max(bytes - (4 * word), 0), 4);
}

/// A thread copies the same unit of every 32nd token. It starts in the last term.
template <class L>
class GradLoader {
 public:
  __device__ GradLoader(const BackwardArgs& args, const BackwardTask& task) {
    const int place = static_cast<int>(threadIdx.x) / row_units;
    unit_ = static_cast<int>(threadIdx.x) % row_units;
    tokens_left_ = task.band.count - place;
    target_ = swizzled_unit(place, unit_, panel_bytes);
    const auto* last_term =
        static_cast<const uint16_t*>(args.grad.data) + ((args.terms - 1) * args.term_stride);
    const int64_t first = args.grad_in_slots ? task.first_slot : task.band.first;
#pragma unroll
    for (int i = 0; i < copies; ++i) {
      const int64_t token = first + min(place + (i * tokens_at_once), task.band.count - 1);
      sources_[i] = last_term + args.grad.offset_of(token) + (unit_ * grad_unit);
    }
  }

  __device__ void advance(int64_t elements) {
#pragma unroll
    for (const uint16_t*& source : sources_) source += elements;
  }

  __device__ void copy(uint32_t stage, int rows) const {
    const int tokens = unit_ * grad_unit < rows ? tokens_left_ : 0;
#pragma unroll
    for (int i = 0; i < copies; ++i) {
      cuda::copy_vector_async(stage + target_ + (i * tokens_at_once * panel_bytes), sources_[i],
                              i * tokens_at_once < tokens);
    }
  }

 private:
  static constexpr int row_units = panel_bytes / cuda::vector_bytes;
  static constexpr int tokens_at_once = BackwardTile::threads / row_units;
  static constexpr int copies = L::tokens / tokens_at_once;

  const uint16_t* sources_[copies];
  uint32_t target_;
  int unit_;
  int tokens_left_;
};

/// A thread copies the same unit of several rows.
template <class L>
class WeightLoader {
 public:
  __device__ WeightLoader(const BackwardArgs& args, const BackwardTask& task) {
    const int unit = static_cast<int>(threadIdx.x) % row_units;
    const int row = static_cast<int>(threadIdx.x) / row_units;
    const int64_t first_byte = (task.column_tile * L::row_bytes) + (unit * cuda::vector_bytes);
    const int64_t left = ceil_div(args.weights.k * Run<L::format>::bits, 8) - first_byte;
    bytes_ = left > 0 ? static_cast<int>(min(left, int64_t{cuda::vector_bytes})) : 0;
    row_ = left > 0 ? row : BackwardTile::depth;
    target_ = L::weights_at + swizzled_unit(row, unit, L::row_bytes);
    source_ = args.weights.data.first + (task.band.group * args.strides.data) +
              (row * args.weights.data.stride) + first_byte;
  }

  __device__ void advance(const BackwardArgs& args, int64_t rows) {
    source_ += rows * args.weights.data.stride;
  }

  __device__ void copy(const BackwardArgs& args, uint32_t stage, int rows) const {
    const int64_t stride = args.weights.data.stride;
    const auto unit = [&](int i, auto copy_unit) {
      copy_unit(stage + target_ + (i * rows_at_once * L::row_bytes),
                source_ + (i * rows_at_once * stride), row_ + (i * rows_at_once) < rows);
    };
    if (args.has_aligned_weights && bytes_ % cuda::vector_bytes == 0) {
#pragma unroll
      for (int i = 0; i < copies; ++i) {
        unit(i, [](auto... place) { cuda::copy_vector_async(place...); });
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < copies; ++i) {
        unit(i, [&](uint32_t to, const uint8_t* from, bool exists) {
          copy_in_words(to, from, exists ? bytes_ : 0);
        });
      }
    }
  }

 private:
  static constexpr int row_units = L::row_bytes / cuda::vector_bytes;
  static constexpr int rows_at_once = BackwardTile::threads / row_units;
  static constexpr int copies = BackwardTile::depth / rows_at_once;

  /// The path for a unit that is unaligned or incomplete. Only a row that starts in the middle of a
  /// word makes the thread wait for its bytes.
  static __device__ void copy_in_words(uint32_t to, const uint8_t* from, int bytes) {
    if (reinterpret_cast<uintptr_t>(from) % 4 == 0) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        cuda::copy_bytes_async(to + (4 * w), from + (4 * w), bytes_in_word(bytes, w));
      }
      return;
    }
#pragma unroll 1
    for (int first = 0; first < cuda::vector_bytes; first += 4) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        word |= first + i < bytes ? uint32_t{from[first + i]} << (8 * i) : 0;
      cuda::store_shared_word(to + first, word);
    }
  }

  const uint8_t* source_;
  uint32_t target_;
  int row_;  ///< It lies past every stage if the unit lies past the rows' ends.
  int bytes_;
};

/// A row's scales are copied as the aligned words that cover them, by four threads. So they start
/// up to three bytes into their place in the stage. That *skew* is the same in every stage, because
/// a stage's rows are a multiple of four.
template <class L>
class ScaleLoader {
 public:
  static __device__ int skew_of(const uint8_t* scales) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(scales) % 4);
  }

  /// Returns the tile's first scale in a row.
  static __device__ const uint8_t* first_of(const BackwardArgs& args, const BackwardTask& task,
                                            int row) {
    return args.weights.scale.first + (task.band.group * args.strides.scale) +
           (row * args.weights.scale.stride) + (task.column_tile * L::row_scales);
  }

  __device__ ScaleLoader(const BackwardArgs& args, const BackwardTask& task) {
    const uint8_t* first = first_of(args, task, row());
    const int64_t left =
        ceil_div(args.weights.k, Run<L::format>::block_size) - (task.column_tile * L::row_scales);
    bytes_ = skew_of(first) + static_cast<int>(min(left, int64_t{L::row_scales})) - (4 * word());
    source_ = first + ((4 * word()) - skew_of(first));
  }

  __device__ void advance(const BackwardArgs& args, int64_t rows) {
    source_ += rows * args.weights.scale.stride;
  }

  __device__ void copy(uint32_t stage, int rows) const {
    const uint32_t target = stage + L::scales_at + (((row() * L::scale_words) + word()) * 4);
#pragma unroll
    for (int w = 0; w < L::scale_words; w += row_threads) {
      if (word() + w >= L::scale_words) break;
      cuda::copy_bytes_async(target + (4 * w), source_ + (4 * w),
                             row() < rows ? bytes_in_word(bytes_, w) : 0);
    }
  }

 private:
  static constexpr int row_threads = BackwardTile::threads / BackwardTile::depth;

  static __device__ int row() { return static_cast<int>(threadIdx.x / row_threads); }
  static __device__ int word() { return static_cast<int>(threadIdx.x % row_threads); }

  const uint8_t* source_;
  int bytes_;  ///< From this thread's word to the end of the tile's scales.
};

}  // namespace tilewright::mx::on_cuda
