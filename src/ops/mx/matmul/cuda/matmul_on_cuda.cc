// mx_matmul on a GPU: its scratch memory and launches.
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/cuda/matrix_launches.h"
#include "test_switches.h"

namespace tilewright::mx {

using namespace on_cuda;

namespace {

ByteRows byte_rows(const cuda::Rows& rows, int64_t first = 0) {
  return {reinterpret_cast<const std::uint8_t*>(rows.base) + (first * rows.stride), rows.stride};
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
    const auto [packed, of_tokens, of_weights, flag, sums] = take_together(
        scratch, {tokens * words_in(plan.product.shape.k) * 4,
                  if_folded((tokens + max_tile_tokens) * 4), if_folded(n), if_folded(bytes_of<int>),
                  plan.combines() ? plan.choice.parts() * tokens * n * 4 : 0});
    panels = packed;
    fold_scales = {static_cast<std::uint8_t*>(of_weights), static_cast<float*>(of_tokens)};
    needs_exact = plan.folded() ? static_cast<int*>(flag) : nullptr;
    partial = static_cast<float*>(sums);
  }
};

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
  const Tokens packed{workspace.panels, tokens, a.terms, {}, a.token_scales(rows.begin)};
  if (plan.folded()) {
    multiply_folded(call, *plan.choice.hopper(), launches.multiply, packed, b, product,
                    workspace.fold_scales, workspace.needs_exact);
  } else {
    multiply(call, plan.choice, launches.multiply, packed, b, product);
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
