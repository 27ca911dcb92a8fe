// Takes the backward kernels' scratch memory, and fills in their arguments.
#include "ops/mx/matmul/cuda/backward_launches.h"

#include "ops/mx/matmul/cuda/backward_kernel_args.h"
#include "test_switches.h"

namespace tilewright::mx::on_cuda {

BackwardProduct::BackwardProduct(cuda::Call& call, const TensorView& grad, const Matrices& b,
                                 const MutableTensorView& out, const std::optional<BandList>& list)
    : call_(call),
      grad_(grad),
      b_(b),
      out_(out, out.rank() - 1),
      out_dtype_(out.dtype),
      bands_(list ? list->bands : nullptr) {
  if (element_count(out) == 0) return;  // The plan then has no bands.
  plan_ = make_cuda_backward_plan(call.op(), work(list), call.gpu, test_switches::forced_tile);
  const auto [terms, sums] = take_together(
      call.scratch(),
      {plan_.work.terms * plan_.term_elements() * 2, plan_.parts * plan_.part_elements() * 4});
  terms_ = terms;
  sums_ = sums;
}

BackwardWork BackwardProduct::work(const std::optional<BandList>& list) const {
  const int64_t rows = grad_.shape[0];
  const int tile_tokens = list ? list->cut.tile_tokens : backward_tile_for(rows).tokens;
  return {.bands = list ? list->cut.bands : ceil_div(rows, tile_tokens),
          .tile_tokens = tile_tokens,
          .n = b_.weights.n,
          .k = b_.weights.k,
          .format = b_.format,
          .terms = terms_in(scales_vary() ? DType::float32 : grad_.dtype),
          .grad_is_aligned = cuda::Rows(grad_, 1).is_aligned(),
          .out_is_aligned = out_.is_linear() && out_.is_aligned(result_unit * size_of(out_dtype_))};
}

void BackwardProduct::run(const int* sources, int64_t first_row) const {
  const BackwardWork& work = plan_.work;
  const bool splits = plan_.splits_grad();
  const bool adds = plan_.adds_parts();
  const int64_t stride = grad_.strides[0];
  const GradRows grad{advanced(grad_.data, first_row * stride * size_of(grad_.dtype)), stride,
                      sources};

  for (int64_t round = 0; round < ceil_div(work.bands, plan_.round_bands); ++round) {
    const Range range = nth_part(round, plan_.round_bands, work.bands);
    const BandRound bands{bands_, range.begin, grad_.shape[0], work.tile_tokens};
    const CudaBackwardPlan::Launches launches = plan_.launches(range.size());
    call_.launch(launches.split, split_terms_kernel(),
                 {.bands = bands,
                  .grad = grad,
                  .grad_dtype = grad_.dtype,
                  .n = work.n,
                  .tensor_scales = scales_vary() ? b_.tensor_scales : TensorScales{},
                  .out = terms_,
                  .terms = work.terms,
                  .term_stride = plan_.term_elements(),
                  .blocks_across = plan_.split_blocks_across()});
    call_.launch(
        launches.multiply, backward_kernel(work.format, work.tile_tokens),
        {.bands = bands,
         .grad = splits ? GradRows{terms_, round_up(work.n, grad_unit)} : grad,
         .grad_in_slots = splits,
         .terms = work.terms,
         .term_stride = plan_.term_elements(),
         .weights = b_.weights,
         .strides = b_.strides,
         .tensor_scales = scales_vary() ? TensorScales{} : b_.tensor_scales,
         .has_aligned_weights = b_.is_aligned(cuda::vector_bytes),
         .out = adds ? sums_ : out_.base,
         .out_dtype = adds ? DType::float32 : out_dtype_,
         .out_in_slots = adds,
         .out_stride = adds ? round_up(work.k, result_unit) : out_.stride / size_of(out_dtype_),
         .part_stride = plan_.part_elements(),
         .parts = plan_.parts,
         .part_stages = plan_.part_stages,
         .tiles_across = plan_.tiles_across()});
    call_.launch(launches.add, add_parts_kernel(),
                 {.bands = bands,
                  .sums = static_cast<const float*>(sums_),
                  .parts = plan_.parts,
                  .part_stride = plan_.part_elements(),
                  .k = work.k,
                  .out = out_,
                  .out_dtype = out_dtype_,
                  .blocks_across = plan_.add_blocks_across()});
  }
}

void sum_rows(const cuda::Call& call, const TensorView& grad, const MutableTensorView& out,
              Integers offsets) {
  const int64_t n = grad.shape[1];
  const int64_t across = ceil_div(n, cuda::warp_size);
  call.launch({"sum_rows", element_count(out) / n * across, cuda::warp_size, bias_groups},
              bias_backward_kernel(),
              {grad.data,
               grad.dtype,
               grad.strides[0],
               offsets,
               {out, out.rank() - 1},
               out.dtype,
               grad.shape[0],
               n,
               across});
}

}  // namespace tilewright::mx::on_cuda
