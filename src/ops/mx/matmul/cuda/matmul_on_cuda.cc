// mx_matmul on a GPU: its scratch memory and launches.
#include "ops/mx/matmul/cuda/kernel_operands.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "test_switches.h"

namespace tilewright::mx {

using namespace on_cuda;

namespace {

ByteRows byte_rows(const cuda::Rows& rows, int64_t first = 0) {
  return {reinterpret_cast<const std::uint8_t*>(rows.base) + (first * rows.stride), rows.stride};
}

/// Whether the Hopper kernel's loaders can read `b`. The copy engine needs aligned rows. Scales are
/// copied as the aligned words that cover them, at offsets that must fit 32 bits.
bool suit_tma(const Matrices& b) {
  const WeightRows& weights = b.weights;
  return b.is_aligned(cuda::vector_bytes) &&
         weights.data.stride >= data_bytes(b.format, weights.k) &&
         weights.data.stride < int64_t{1} << 40 && is_aligned(weights.scale.first, 4) &&
         weights.scale.stride >= 0 && weights.scale.stride < 1 << 22;
}

struct Workspace {
  void* panels;  ///< It has room for bfloat16, since a folded plan may fall back to that.
  FoldScales fold_scales;
  int* needs_exact;  ///< Null unless the plan is folded.
  float* partial;

  Workspace(Scratch& scratch, const CudaMatmulPlan& plan) {
    const int64_t n = plan.product.shape.n;
    const int64_t tokens = plan.round_rows * plan.product.terms;
    const auto if_folded = [&](int64_t bytes) { return plan.folded() ? bytes : 0; };
    const auto [packed, of_tokens, of_weights, flag, sums] =
        take_together(scratch, {tokens * words_in(plan.product.shape.k) * 4,
                                if_folded(round_up(tokens, max_tile_tokens) * 4), if_folded(n),
                                if_folded(bytes_of<int>),
                                plan.combines() ? plan.choice.parts() * tokens * n * 4 : 0});
    panels = packed;
    fold_scales = {static_cast<std::uint8_t*>(of_weights), static_cast<float*>(of_tokens)};
    needs_exact = plan.folded() ? static_cast<int*>(flag) : nullptr;
    partial = static_cast<float*>(sums);
  }
};

HopperArgs hopper_args(const cuda::Call& call, const CudaMatmulPlan& plan, const HopperTile& tile,
                       const WeightRows& weights, const Workspace& workspace, const Result& result,
                       int tokens) {
  const int box_tokens = std::min(tokens, tile.tokens);
  const int64_t panels = plan.chunks() * tile.panels() / tile.chunks;
  return {
      .weights = call.tensor_map({.data = weights.data.first,
                                  .rank = 2,
                                  .shape = {data_bytes(hopper_weights, weights.k), weights.n},
                                  .strides = {weights.data.stride},
                                  .box = {tile.box_width(), tile.rows()}}),
      .activations = call.tensor_map(
          {.data = workspace.panels,
           .rank = 3,
           .shape = {panel_bytes, tokens, panels},
           .strides = {panel_bytes, int64_t{tokens} * panel_bytes},
           .box = {panel_bytes, box_tokens, tokens < tile.tokens ? 1 : tile.panels()}}),
      .scales = weights.scale.first,
      .result = result,
      .fold_scales = workspace.fold_scales,
      .scale_stride = static_cast<int>(weights.scale.stride),
      .tokens = tokens,
      .n = static_cast<int>(weights.n),
      .blocks = static_cast<int>(block_count(hopper_weights, weights.k)),
      .row_tiles = static_cast<int>(ceil_div(weights.n, tile.rows())),
      .token_tiles = static_cast<int>(ceil_div(tokens, tile.tokens)),
      .stages = static_cast<int>(ceil_div(plan.chunks(), tile.chunks)),
      .box_tokens = box_tokens,
      .split_k = plan.choice.split_k(),
  };
}

void run_round(const cuda::Call& call, const CudaMatmulPlan& plan, const Source& a,
               const Matrices& b, const Workspace& workspace, Range rows, const Result& result) {
  const WeightRows& weights = b.weights;
  const CudaMatmulPlan::Launches launches = plan.launches(rows.size());
  const auto tokens = static_cast<int>(rows.size() * a.terms);
  const auto chunks = static_cast<int>(plan.chunks());
  if (plan.folded()) {
    call.zero(workspace.needs_exact, bytes_of<int>);
    call.launch(launches.fold, fold_kernel(),
                {weights, byte_rows(a.data, rows.begin), byte_rows(a.scale, rows.begin),
                 workspace.panels, workspace.fold_scales, workspace.needs_exact, tokens, chunks});
  }
  call.launch(launches.pack, a.pack,
              {a.data, a.scale, rows.begin, weights.k, a.terms, tokens, chunks, workspace.panels,
               workspace.needs_exact});

  const Partial partial{workspace.partial, rows.size(), weights.n, plan.choice.parts(), a.terms};
  const Result product = plan.combines() ? result_of(view_of(partial)) : result;
  const auto args_for = [&](const HopperTile& tile) {
    return hopper_args(call, plan, tile, weights, workspace, product, tokens);
  };
  const HopperChoice* hopper = plan.choice.hopper();
  if (plan.folded()) {
    call.launch(
        launches.multiply, folded_kernel(hopper->tile),
        {args_for(hopper->shape()), args_for(hopper->exact_shape()), workspace.needs_exact});
  } else if (hopper != nullptr) {
    call.launch(launches.multiply, hopper_kernel(hopper->tile), args_for(hopper->shape()));
  } else {
    call.launch(launches.multiply, portable_kernel(b.format, plan.choice.portable()->tile),
                {.factors = {b.factor(product)},
                 .panels = workspace.panels,
                 .panel_tokens = tokens,
                 .tokens = tokens,
                 .terms = a.terms,
                 .chunks = chunks,
                 .split_k = plan.choice.split_k(),
                 .token_scales = a.token_scales(rows.begin)});
  }
  call.launch(launches.combine, combine_kernel(), {partial, weights.n, result});
}

}  // namespace

void run_matmul(cuda::Call& call, const MatmulInputs& inputs, const Shape& shape,
                const MutableTensorView& out_view) {
  const Source a = source_of(call, inputs.a);
  const Matrices b(call, inputs.b, inputs.options.bias);
  const MutableTensorView out = cuda::Rows(out_view, out_view.rank() - 1).is_linear()
                                    ? call.output(out_view, 1)
                                    : call.separate_output(out_view);

  const CudaMatmulPlan plan =
      make_cuda_matmul_plan({.shape = shape,
                             .format = inputs.b.format,
                             .terms = a.terms,
                             .weights_suit_tma = suit_tma(b),
                             .may_fold = a.can_fold && inputs.options.precision == Precision::fast,
                             .has_token_scales = a.tensor_scales.data != nullptr},
                            call.gpu, test_switches::forced_tile);
  const Workspace workspace(call.scratch(), plan);
  for (int64_t round = 0; round < ceil_div(shape.m, plan.round_rows); ++round) {
    const Range rows = nth_part(round, plan.round_rows, shape.m);
    run_round(call, plan, a, b, workspace, rows, result_of(out, rows.begin, b.bias));
  }
}

}  // namespace tilewright::mx
