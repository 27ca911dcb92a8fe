// The GPU's `Engine`, which carries out the passes of every scatter operator but scatter_mean_div.
#include "ops/scatter/scatter_engine.h"

#include "ops/scatter/cuda/device_groups.h"
#include "ops/scatter/cuda/pass_cuda_kernels.h"

namespace tilewright::scatter {

using namespace on_cuda;

namespace {

/// The columns that a lane of a fold or a map takes: 16 bytes of floats where the operands allow.
int pack_for(const TermOperands& terms, const Operand& out, int64_t width) {
  const Operand& lead = terms.x.size > 0 ? terms.x : out;
  if (!floats.contains(lead.dtype) || terms.w.size > lead.size) return 1;
  for (const Operand* operand : {&terms.x, &terms.w, &terms.p, &terms.q, &out}) {
    const bool aligned = operand->batches.is_aligned() && operand->stride % cuda::vector_bytes == 0;
    if (operand->size > 0 && (!aligned || operand->size < lead.size)) return 1;
  }
  return cuda::pack_size(lead.dtype, width);
}

class CudaEngine final : public Engine {
 public:
  CudaEngine(cuda::Call& call, const Grouping& grouping)
      : Engine(call, grouping), shape_(grouping.shape), call_(call), groups_(call_, grouping) {}

  void sum(const TensorView& src_view, const MutableTensorView& out_view, bool mean,
           const ScatterOptions& options) override {
    const int axis = grouping().batch_axes;
    const DType dtype = src_view.dtype;
    const TensorView src = input(src_view);
    const MutableTensorView out = output(out_view, options.include_out);
    const bool aligned =
        cuda::Rows(src, axis + 1).is_aligned() && cuda::Rows(out, axis + 1).is_aligned();
    const bool sorts = options.deterministic || grouping().is_indptr || grouping().plan;
    const CudaMeanPlan plan =
        make_cuda_mean_plan(shape_, grouping().lists(), dtype, sorts, aligned);
    const MeanOperands operands{
        .sizes = plan.sizes,
        .layout = plan.layout,
        .src = {src, axis},
        .out = {out, axis},
        .src_stride = src.strides[axis],
        .out_stride = out.strides[axis],
        .include_out = options.include_out,
        .divide = mean,
    };
    if (plan.atomic) {
      sum_by_atomics(plan, operands, atomic_kernels(dtype, plan.pack));
    } else {
      sum_by_sorting(plan, operands, gather_kernels(dtype, cuda::packing_of(plan.pack, aligned)));
    }
  }

  void fold(const Fold& fold, const MutableTensorView& out_view) override {
    const TermOperands terms = operands(fold.terms);
    const Operand out = operand(output(out_view));
    const CudaMeanPlan plan = widened(groups_.plan(), pack_for(terms, out, shape_.width));
    const Sizes& sizes = plan.sizes;
    const MutableTensorView arg = fold.arg ? output(*fold.arg) : MutableTensorView();
    const int64_t nodes = fold.terms.x ? sizes.leaves() + sizes.branches() : 0;
    FoldArgs args{
        .sizes = sizes,
        .layout = plan.layout,
        .sorted = groups_.sorted(),
        .terms = terms,
        .finish = fold.finish,
        .start = operand(fold.start),
        .factor = operand(fold.factor),
        .out = out,
        .arg = fold.arg ? operand(arg) : Operand(),
        .nodes = call_.scratch().take<std::byte>(nodes * cell_bytes, sizes.copies * shape_.width),
        .team = 0,
        .level = {},
    };
    const auto run = [&](const cuda::Launch& launch, FoldArgs::Level level) {
      args.level = level;
      args.team = level == FoldArgs::Level::segments ? plan.team : plan.node_team;
      call_.launch(launch, fold_kernel(real_dtype(out_view.dtype), plan.pack), args);
    };
    if (nodes > 0) {
      run(plan.leaves, FoldArgs::Level::leaves);
      run(plan.branches, FoldArgs::Level::branches);
    }
    run(plan.segments, FoldArgs::Level::segments);
  }

  void map(const Terms& terms, const MutableTensorView& out_view) override {
    MapArgs args{.elements = {}, .terms = operands(terms), .out = operand(output(out_view))};
    if (shape_.segments == 0) args.terms.p = args.terms.q = {};
    const int pack = pack_for(args.terms, args.out, shape_.width);
    args.elements =
        elements(groups_.keys(), ceil_div(shape_.length, map_rows), shape_.width / pack);
    call_.launch(cuda::per_thread("map", args.elements.count, mean_threads),
                 map_kernel(real_dtype(out_view.dtype), pack), args);
  }

  void spread(const TensorView& segments, const MutableTensorView& out_view) override {
    const MutableTensorView out = output(out_view);
    const Operand from = operand(segments);
    const Operand to = operand(out);
    const int64_t bytes = shape_.width * to.size;
    int unit = cuda::vector_bytes;
    while ((bytes | from.stride | to.stride) % unit != 0 || !from.batches.is_aligned(unit) ||
           !to.batches.is_aligned(unit)) {
      unit /= 2;
    }
    const SpreadArgs args{elements(groups_.keys(), shape_.length, bytes / unit), from, to};
    call_.launch(cuda::per_thread("spread", args.elements.count), spread_kernel(unit), args);
  }

  void place(const TensorView& values, const TensorView& arg,
             const MutableTensorView& out_view) override {
    const bool has_gaps = !is_dense(in_memory_order(out_view));
    const MutableTensorView out = has_gaps ? call_.separate_output(out_view) : output(out_view);
    const PlaceArgs args{elements(nullptr, shape_.segments, shape_.width), operand(values),
                         operand(arg), operand(out)};
    call_.zero(const_cast<void*>(in_memory_order(out).data), byte_count(out));
    call_.launch(cuda::per_thread("place", args.elements.count), place_kernel(), args);
  }

  void write_plan(const MutableTensorView& plan) override {
    const MutableTensorView out = call_.output(plan, 1);
    // The 32-bit words fill only about half of the plan, and the rest must not stay uninitialised.
    call_.zero(out.data, byte_count(out));
    groups_.sort_into(static_cast<std::int32_t*>(out.data));
  }

 private:
  Operand operand(const Optional& given) {
    if (!given) return {};
    const TensorView view = input(*given);
    const int axis = grouping().batch_axes;
    const int64_t size = size_of(view.dtype);
    return {{view, axis}, view.strides[axis] * size, static_cast<int>(size), view.dtype};
  }

  TermOperands operands(const Terms& terms) {
    return {terms.formula, operand(terms.x), operand(terms.w), operand(terms.p), operand(terms.q)};
  }

  Elements elements(const std::uint32_t* keys, int64_t length, int64_t width) const {
    return {groups_.plan().sizes, keys, length, width, shape_.batches * length * width};
  }

  void sum_by_sorting(const CudaMeanPlan& plan, const MeanOperands& operands,
                      const GatherKernels& kernels) {
    const Sizes& sizes = plan.sizes;
    const int64_t node = sizes.copies * plan.layout.width;
    const int64_t count = sizes.leaves() + sizes.branches();
    auto* nodes = call_.scratch().take<float>(2 * count, node);
    const GatherArgs args{operands,     groups_.sorted(), nodes, nodes + (sizes.leaves() * node),
                          count * node, plan.team};
    call_.launch(plan.leaves, kernels.leaves, args);
    call_.launch(plan.branches, kernels.branches, args);
    call_.launch(plan.segments, kernels.segments, args);
  }

  void sum_by_atomics(const CudaMeanPlan& plan, const MeanOperands& operands,
                      const AtomicKernels& kernels) {
    const int64_t keys = plan.sizes.keys();
    const int64_t sums = plan.sizes.copies * keys * plan.layout.width;
    // The header holds `first_bad` and `any_large`. Its size keeps the sums aligned to cache lines.
    constexpr int64_t header = 64;
    const int64_t to_counts = header + (2 * sums);
    auto* words = call_.scratch().take<float>(to_counts + keys);
    call_.zero(words, (to_counts + keys) * bytes_of<float>);
    AtomicArgs args{
        .operands = operands,
        .index = groups_.checked(),
        .sums = words + header,
        .counts = reinterpret_cast<std::int32_t*>(words + to_counts),
        .large_sums = words + header + sums,
        .any_large = reinterpret_cast<std::int32_t*>(words + header - 1),
    };
    args.index.first_bad = reinterpret_cast<unsigned long long*>(words);
    call_.launch(plan.add, kernels.add, args);
    call_.launch(plan.divide, kernels.divide, args);
  }

  Shape shape_;
  cuda::Call& call_;
  DeviceGroups groups_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(cuda::Call& call, const Grouping& grouping) {
  cuda::throw_deferred_error();
  return std::make_unique<CudaEngine>(call, grouping);
}

}  // namespace tilewright::scatter
