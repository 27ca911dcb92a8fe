// The engine of Intel's AMX tiles, for forward products from four tokens up and for backward
// products.
//
// Tiles multiply only bfloat16. Weights are exact in that type, and a float16 or float32 activation
// is split into two or three terms. Two guards keep that exact: `terms_of` turns away values whose
// terms the tiles would flush, and `TileWorker::restore_infinities` repairs the NaN that a zero
// term makes of an infinite weight.
#include "ops/mx/matmul/cpu/engines/amx_backward.h"
#include "ops/mx/matmul/cpu/engines/amx_forward.h"
#include "ops/mx/matmul/cpu/engines/bfloat16_terms.h"

namespace tilewright::mx::on_cpu {

struct AmxEngine;

namespace {

using namespace simd;

/// With fewer tokens, a forward product is faster on vectors.
constexpr int64_t min_tokens = 4;

/// The activations of a tile may take half of the L2 cache.
constexpr int64_t activation_bytes = 1 << 20;

template <class Slots>
auto pack_for(int terms) {
  constexpr decltype(Engine::pack) by_terms[] = {pack_terms<Slots, 1>, pack_terms<Slots, 2>,
                                                 pack_terms<Slots, 3>};
  return by_terms[terms - 1];
}

template <MXFormat format>
Engine forward_engine(const Shape& shape, int terms) {
  const bool few_tokens = shape.m <= 2 * tile_rows;
  const int64_t value_bytes = terms * bytes_of<BFloat16>;
  const int64_t depth =
      round_down(activation_bytes / ((few_tokens ? 32 : 128) * value_bytes), panel_depth);
  const int64_t tokens = activation_bytes / (min(depth, max<int64_t>(shape.k, 1)) * value_bytes);
  return {.geometry = {.name = few_tokens ? "AMX, few rows" : "AMX, blocked",
                       .max_rows = min<int64_t>(round_down(tokens, 2 * tile_rows), 256),
                       .max_cols = 256,
                       .max_depth = depth,
                       .row_granule = shape.m <= tile_rows ? tile_rows : 2 * tile_rows,
                       .col_granule = few_tokens ? tile_rows : panel_weight_rows,
                       .step = decode_step,
                       .step_words = terms * lanes,
                       .panel_rows = tile_rows,
                       .terms = terms,
                       .transposed = true},
          .pack = pack_for<BFloat16Decoder<format>>(terms),
          .multiply = few_tokens ? multiply_few_tokens<format> : multiply_many_tokens<format>};
}

/// The depth is limited so that a panel fits the L1 cache, and the other sizes so that the whole
/// tile fits the L2 cache.
template <MXFormat format>
Engine backward_engine(int terms) {
  return {.geometry = {.name = "AMX, backward",
                       .max_rows = 256,
                       .max_cols = 512,
                       .max_depth = 512,
                       .row_granule = tile_rows,
                       .col_granule = pack_size,
                       .step = decode_step,
                       .step_words = terms * lanes,
                       .terms = terms,
                       .decoded_bytes = bytes_of<BFloat16>},
          .pack = pack_for<NaturalOrder>(terms),
          .multiply = multiply_backward_on_tiles<format>};
}

std::optional<Engine> make_offer(const ProductKind& kind, const cpu::Machine& /*machine*/) {
  const bool forward = kind.direction == Direction::forward;
  const int terms = kind.may_round() ? 1 : kind.terms;
  if (terms == too_small_for_terms || (forward && kind.shape.m < min_tokens)) return std::nullopt;
  return with_format(kind.weights, [&]<MXFormat format>() {
    return forward ? forward_engine<format>(kind.shape, terms) : backward_engine<format>(terms);
  });
}

constexpr Offer<AmxEngine> offer{make_offer};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::offer);
