// mhc_pre's parameters, as its forward and backward GPU kernels take them. A *mix* is one of the
// weight's R rows.
#pragma once

#include "ops/mhc/cuda/stream_rows.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc::on_cuda {

/// A *tile* is the mixes that one mma instruction takes.
inline constexpr int tile_mixes = 8;

/// The number of tiles with 4 streams, which is the usual n, and with 8, which is the most.
inline constexpr int usual_tiles = 3;
inline constexpr int max_tiles = 10;

/// The weight, [R, nD].
struct Weight {
  Weight(const TensorView& view, int64_t width)
      : data(static_cast<const float*>(view.data)),
        stride(view.strides[0]),
        vectors(are_vectors({view}) && cuda::pack_size(view.dtype, width) > 1) {}

  const float* data;
  int64_t stride;
  bool vectors;  ///< Whether each stream's part of a row is whole aligned vectors.
};

/// The parameters that turn a token's projection m into its coefficients.
struct Mixing {
  Mixing(const MhcParameters& parameters, int64_t n, const MhcOptions& chosen)
      : scale(static_cast<const float*>(parameters.scale.data)),
        bias(static_cast<const float*>(parameters.bias.data)),
        streams(static_cast<int>(n)),
        mixes(static_cast<int>(parameters.bias.shape[0])),
        options(chosen) {}

  const float* scale;
  const float* bias;
  int streams;
  int mixes;
  MhcOptions options;
};

}  // namespace tilewright::mhc::on_cuda
