#include "cuda/call.h"
#include "ops/mx/cuda/matmul_kernels.h"
#include "ops/mx/cuda/plan.h"

namespace tilewright::mx {
namespace {

ByteRows byte_rows(const cuda::Rows& rows, int64_t first = 0) {
  return {reinterpret_cast<const std::uint8_t*>(rows.base) + (first * rows.stride), rows.stride};
}

Weights weights_of(cuda::Call& call, const MXTensor& b, const Shape& shape) {
  const auto rows = [&](const TensorView& view) {
    ByteRows result = byte_rows({call.input(view, 1), 1});
    if (shape.n == 1) result.stride = round_up(view.shape[1], cuda::vector_bytes);  // any will do
    return result;
  };
  return {rows(b.data), rows(used_scales(b)), shape.n, shape.k};
}

bool has_aligned_rows(const ByteRows& rows, int64_t bytes) {
  return is_aligned(rows.first, bytes) && rows.stride % bytes == 0;
}

/// Scales are copied as the aligned words that cover them, at offsets that take 32 bits.
bool suit_tma(const Weights& weights) {
  return has_aligned_rows(weights.data, cuda::vector_bytes) &&
         weights.data.stride >= weights.k / 2 && weights.data.stride < int64_t{1} << 40 &&
         is_aligned(weights.scale.first, 4) && weights.scale.stride >= 0 &&
         weights.scale.stride < 1 << 22;
}

/// Either kind of activations, ready for the pass that prepares them.
struct Source {
  cuda::Rows data;
  cuda::Rows scale;
  cuda::Kernel<PrepareArgs> prepare;
  int terms;
  bool can_fold;
};

Source source_of(cuda::Call& call, const Activations& a) {
  if (const auto* plain = std::get_if<TensorView>(&a)) {
    const int terms = plain->dtype == DType::bfloat16 ? 1 : plain->dtype == DType::float16 ? 2 : 3;
    return {
        {call.input(*plain, 1), plain->rank() - 1}, {}, prepare_kernel(plain->dtype), terms, false};
  }
  const auto& packed = std::get<MXTensor>(a);
  const int axes = packed.data.rank() - 1;
  const cuda::Rows data(call.input(packed.data, 1), axes);
  const cuda::Rows scale(call.input(used_scales(packed), 1), axes);
  return {data, scale, prepare_kernel(packed.format), 1,
          packed.format == MXFormat::e4m3 && data.is_linear() && data.is_aligned(4) &&
              scale.is_linear()};
}

/// Rows [first, ...) of a matrix whose rows are linear.
Result result_of(const MutableTensorView& view, int64_t first,
                 const std::optional<TensorView>& bias) {
  const cuda::Rows rows(view, view.rank() - 1);
  const int64_t size = size_of(view.dtype);
  return {.data = rows.base + (first * rows.stride),
          .stride = rows.stride / size,
          .dtype = view.dtype,
          .has_pairs = view.shape[view.rank() - 1] % 2 == 0 && rows.is_aligned(2 * size),
          .bias = bias ? bias->data : nullptr,
          .bias_stride = bias ? bias->strides[0] : 0,
          .bias_dtype = bias ? bias->dtype : DType::float32};
}

struct Workspace {
  void* slabs;
  RowScales row_scales;
  float* partial;

  /// One allocation: through Python, each costs as much as a launch.
  Workspace(Scratch& scratch, const CudaMatmulPlan& plan) {
    const int64_t n = plan.product.shape.n;
    const int64_t tokens = plan.round_rows * plan.product.terms;
    const int64_t slab_floats = plan.chunks() * (plan.folded() ? 1 : 2) * tokens * slab_bytes / 4;
    const int64_t token_scales = plan.folded() ? round_up(tokens, max_tile_tokens) : 0;
    const int64_t weight_scales = plan.folded() ? ceil_div(n, 4) : 0;
    const int64_t partials = plan.combines() ? plan.parts() * tokens * n : 0;
    auto* floats = scratch.take<float>(slab_floats + token_scales + partials + weight_scales);
    slabs = floats;
    row_scales.of_tokens = floats + slab_floats;
    partial = row_scales.of_tokens + token_scales;
    row_scales.of_weights = reinterpret_cast<std::uint8_t*>(partial + partials);
  }
};

HopperArgs hopper_args(const cuda::Call& call, const CudaMatmulPlan& plan, const Weights& weights,
                       const Workspace& workspace, const Result& result, int tokens) {
  const HopperTile& tile = plan.hopper_tile();
  const int box_tokens = std::min(tokens, tile.tokens);
  const int64_t slabs = plan.chunks() * tile.slabs() / tile.chunks;
  return {
      .weights = call.tensor_map({.data = weights.data.first,
                                  .rank = 2,
                                  .shape = {weights.k / 2, weights.n},
                                  .strides = {weights.data.stride},
                                  .box = {tile.box_width(), tile.rows()}}),
      .activations = call.tensor_map(
          {.data = workspace.slabs,
           .rank = 3,
           .shape = {slab_bytes, tokens, slabs},
           .strides = {slab_bytes, int64_t{tokens} * slab_bytes},
           .box = {slab_bytes, box_tokens, tokens < tile.tokens ? 1 : tile.slabs()}}),
      .scales = weights.scale.first,
      .result = result,
      .row_scales = workspace.row_scales,
      .scale_stride = static_cast<int>(weights.scale.stride),
      .tokens = tokens,
      .n = static_cast<int>(weights.n),
      .blocks = static_cast<int>(block_count(weights.k)),
      .row_tiles = static_cast<int>(ceil_div(weights.n, tile.rows())),
      .token_tiles = static_cast<int>(ceil_div(tokens, tile.tokens)),
      .stages = static_cast<int>(plan.stages()),
      .box_tokens = box_tokens,
      .split = plan.split,
  };
}

void run_round(const cuda::Call& call, const CudaMatmulPlan& plan, const Source& a,
               const Weights& weights, const Workspace& workspace, Range rows,
               const Result& result) {
  const CudaMatmulPlan::Launches launches = plan.launches(rows.size());
  const auto tokens = static_cast<int>(rows.size() * a.terms);
  const auto chunks = static_cast<int>(plan.chunks());
  if (plan.folded()) {
    call.launch(launches.prepare, fold_kernel(),
                {weights, byte_rows(a.data, rows.begin), byte_rows(a.scale, rows.begin),
                 workspace.slabs, workspace.row_scales, tokens, chunks});
  } else {
    call.launch(launches.prepare, a.prepare,
                {a.data, a.scale, rows.begin, weights.k, static_cast<int>(rows.size()), tokens,
                 chunks, workspace.slabs});
  }

  const Result product =
      plan.combines()
          ? result_of(
                {workspace.partial, DType::float32, {tokens * int64_t{plan.parts()}, weights.n}}, 0,
                {})
          : result;
  if (plan.hopper) {
    call.launch(launches.multiply, hopper_kernel(plan.tile),
                hopper_args(call, plan, weights, workspace, product, tokens));
  } else {
    const bool aligned = has_aligned_rows(weights.data, cuda::vector_bytes);
    call.launch(launches.multiply, portable_kernel(plan.product.format, plan.tile),
                {weights, aligned ? static_cast<int>(weights.k / block_size) : 0, workspace.slabs,
                 product, tokens, chunks, plan.split});
  }
  call.launch(launches.combine, combine_kernel(),
              {workspace.partial, result, rows.size(), weights.n, plan.parts(), a.terms});
}

}  // namespace

void matmul_on_cuda(const MatmulInputs& inputs, const Shape& shape,
                    const MutableTensorView& out_view, const Context& context) {
  cuda::Call call(matmul_name, out_view.device, context);
  const Source a = source_of(call, inputs.a);
  const Weights weights = weights_of(call, inputs.b, shape);
  std::optional<TensorView> bias;
  if (inputs.options.bias) bias = call.input(*inputs.options.bias, 0);
  const Output out = cuda::Rows(out_view, out_view.rank() - 1).is_linear()
                         ? call.output(out_view, 1)
                         : call.separate_output(out_view);

  const CudaMatmulPlan plan =
      make_cuda_matmul_plan({.shape = shape,
                             .format = inputs.b.format,
                             .terms = a.terms,
                             .weights_suit_tma = suit_tma(weights),
                             .may_fold = a.can_fold && inputs.options.precision == Precision::fast},
                            call.gpu, forced_tile);
  const Workspace workspace(call.scratch(), plan);
  for (int64_t round = 0; round < ceil_div(shape.m, plan.round_rows); ++round) {
    const Range rows = nth_part(round, plan.round_rows, shape.m);
    run_round(call, plan, a, weights, workspace, rows, result_of(out.view, rows.begin, bias));
  }
  call.finish(out);
}

}  // namespace tilewright::mx
