// mx_grouped_matmul on a GPU: its scratch memory and launches.
#include "ops/mx/matmul/cuda/group_offsets.h"
#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"
#include "ops/mx/matmul/cuda/matrix_launches.h"
#include "test_switches.h"

namespace tilewright::mx {

using namespace on_cuda;

void run_grouped(cuda::Call& call, const GroupedInputs& inputs, const Shape& shape,
                 const MutableTensorView& out_view) {
  cuda::throw_deferred_error();
  const Source a = source_of(call, inputs.product.a);
  const Matrices b(call, inputs.product.b, inputs.product.options.bias);
  const Offsets offsets(call, inputs.offsets, shape.m);
  const MutableTensorView out = call.output(out_view, 1);

  const CudaGroupedPlan plan =
      make_cuda_grouped_plan({.shape = shape,
                              .format = b.format,
                              .terms = a.terms,
                              .weights_suit_tma = suit_tma(b),
                              .has_token_scales = a.tensor_scales.data != nullptr},
                             offsets.groups(), call.gpu, test_switches::forced_tile);
  const CudaGroupedProduct& product = plan.product;
  const bool combines = plan.combine.blocks > 0;
  const int64_t most_tokens = plan.round_rows * a.terms;
  const auto [bands, panels, sums] = take_together(
      call.scratch(), {product.cut.bands * bytes_of<Band>, most_tokens * words_in(shape.k) * 4,
                       combines ? product.choice.parts() * most_tokens * shape.n * 4 : 0});
  const BandList list{product.cut, static_cast<Band*>(bands)};
  const auto chunks = static_cast<int>(ceil_div(shape.k, chunk_size));

  for (int64_t round = 0; round < ceil_div(shape.m, plan.round_rows); ++round) {
    const Range rows = nth_part(round, plan.round_rows, shape.m);
    const auto tokens = static_cast<int>(rows.size() * a.terms);
    const Partial partial{static_cast<float*>(sums), rows.size(), shape.n, product.choice.parts(),
                          a.terms};
    const Result result =
        combines ? result_of(view_of(partial), 0, b.bias) : result_of(out, rows.begin, b.bias);
    offsets.list_bands(rows, list);
    call.launch(plan.pack, a.pack,
                {a.data, a.scale, rows.begin, shape.k, a.terms, tokens, chunks, panels});
    multiply(call, product.choice, product.launch,
             {panels, tokens, a.terms, list, a.token_scales(rows.begin)}, b, result);
    call.launch(plan.combine, combine_kernel(), {partial, shape.n, result_of(out, rows.begin)});
  }
}

}  // namespace tilewright::mx
