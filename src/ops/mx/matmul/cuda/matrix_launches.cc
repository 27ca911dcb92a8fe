// Fills in the matrix kernels' arguments, and describes their operands to the copy engine.
#include "ops/mx/matmul/cuda/matrix_launches.h"

namespace tilewright::mx::on_cuda {
namespace {

int chunks_in(int64_t k) { return static_cast<int>(ceil_div(k, chunk_size)); }

/// The copy engine wants a valid stride even for an axis of one group.
int64_t group_stride_of(const Matrices& b) {
  return b.groups > 1 ? b.strides.data : b.weights.n * b.weights.data.stride;
}

HopperWeights hopper_weights(const cuda::Call& call, const HopperTile& tile, int box_rows,
                             const Matrices& b, const Bias& bias) {
  const WeightRows& weights = b.weights;
  return {.codes = call.tensor_map({.data = weights.data.first,
                                    .rank = 3,
                                    .shape = {data_bytes(b.format, weights.k), weights.n, b.groups},
                                    .strides = {weights.data.stride, group_stride_of(b)},
                                    .box = {tile.box_width(), box_rows, 1}}),
          .scales = weights.scale.first,
          .scale_group_stride = b.strides.scale,
          .scale_stride = static_cast<int>(weights.scale.stride),
          .tensor_scales = b.tensor_scales,
          .bias = bias};
}

/// With `up`, the product is gated, and `b` is its gate.
HopperArgs hopper_args(const cuda::Call& call, const HopperTile& tile, int split_k, const Tokens& a,
                       const Matrices& b, const Result& result, const Matrices* up = nullptr) {
  const bool is_gated = up != nullptr;
  const bool is_grouped = a.list.bands != nullptr;
  const int64_t n = b.weights.n;
  const int chunks = chunks_in(b.weights.k);
  const int box_rows = is_gated ? tile.rows() / 2 : tile.rows();
  const HopperWeights first = hopper_weights(call, tile, box_rows, b, result.bias);

  // A band loads only as many tokens as it multiplies.
  const int box_tokens = std::min(a.count, is_grouped ? tile.width_step() : tile.tokens);
  const auto token_tiles = static_cast<int>(ceil_div(a.count, tile.tokens));
  return {
      .weights = {first, is_gated ? hopper_weights(call, tile, box_rows, *up, up->bias) : first},
      .activations = call.tensor_map(
          {.data = a.panels,
           .rank = 3,
           .shape = {panel_bytes, a.count, int64_t{chunks} * tile.panels() / tile.chunks},
           .strides = {panel_bytes, int64_t{a.count} * panel_bytes},
           .box = {panel_bytes, box_tokens, box_tokens < tile.tokens ? 1 : tile.panels()}}),
      .result = result,
      .bands = a.list.bands,
      .is_gated = is_gated,
      // The plan takes a small tile only for groups that should fit in one band.
      .reads_weights_once = token_tiles == 1 || (is_grouped && tile.tokens <= 64),
      .tokens = a.count,
      .terms = a.terms,
      .n = static_cast<int>(n),
      .blocks = static_cast<int>(block_count(b.format, b.weights.k)),
      .row_tiles = static_cast<int>(ceil_div(is_gated ? gated_rows(n) : n, tile.rows())),
      .token_tiles = is_grouped ? a.list.cut.bands : token_tiles,
      .stages = static_cast<int>(ceil_div(chunks, tile.chunks)),
      .box_tokens = box_tokens,
      .split_k = split_k,
  };
}

}  // namespace

// The copy engine needs aligned rows, and axes that do not overlap. Scales are copied as the
// aligned words that cover them, at offsets that must fit 32 bits.
bool suit_tma(const Matrices& b) {
  const WeightRows& weights = b.weights;
  return b.groups > 0 && weights.n > 0 && b.is_aligned(cuda::vector_bytes) &&
         weights.data.stride >= data_bytes(b.format, weights.k) &&
         group_stride_of(b) >= weights.n * weights.data.stride &&
         group_stride_of(b) < int64_t{1} << 40 && b.has_aligned_scales() &&
         weights.scale.stride >= 0 && weights.scale.stride < 1 << 22;
}

void multiply(const cuda::Call& call, const TileChoice& choice, const cuda::Launch& launch,
              const Tokens& a, const Matrices& b, const Result& result) {
  if (launch.blocks == 0) return;  // The copy engine has no description for an empty tensor.
  if (const HopperChoice* hopper = choice.hopper()) {
    call.launch(launch, hopper_kernel(hopper->tile),
                hopper_args(call, hopper->shape(), hopper->split_k, a, b, result));
  } else {
    call.launch(launch, portable_kernel(b.format, choice.portable()->tile),
                {.factors = {b.factor(result)},
                 .panels = a.panels,
                 .panel_tokens = a.count,
                 .tokens = a.count,
                 .terms = a.terms,
                 .chunks = chunks_in(b.weights.k),
                 .split_k = choice.split_k(),
                 .bands = a.list.bands,
                 .token_scales = a.scales});
  }
}

void multiply_folded(const cuda::Call& call, const HopperChoice& choice, const cuda::Launch& launch,
                     const Tokens& a, const Matrices& b, const Result& result,
                     const FoldScales& fold_scales, const int* needs_exact) {
  FoldedArgs args{hopper_args(call, choice.shape(), choice.split_k, a, b, result),
                  hopper_args(call, choice.exact_shape(), choice.split_k, a, b, result),
                  needs_exact};
  args.fold_scales = fold_scales;
  call.launch(launch, folded_kernel(choice.tile), args);
}

void multiply_gated(const cuda::Call& call, const HopperChoice& choice, const cuda::Launch& launch,
                    const Tokens& a, const Matrices& gate, const Matrices& up,
                    const GatedActivation& activation, void* hidden) {
  if (launch.blocks == 0) return;
  const Result result{hidden, 0, DType::bfloat16, false, gate.bias};
  HopperArgs args = hopper_args(call, choice.shape(), choice.split_k, a, gate, result, &up);
  args.activation = activation;
  call.launch(launch, hopper_kernel(choice.tile), args);
}

}  // namespace tilewright::mx::on_cuda
