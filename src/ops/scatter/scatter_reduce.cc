// The public scatter reductions, gathers and gradients: their checks, and the passes of an engine
// that compute them.
#include "ops/scatter/scatter_checked.h"
#include "ops/scatter/with_engine.h"

namespace tilewright {
namespace scatter {
namespace {

/// Std and logsumexp take two passes, since one would cancel or overflow.
Terms squares_about_mean(Engine& engine, const TensorView& x) {
  return {x, Formula::excess, {}, engine.table({{x}, {Combine::add, Ending::mean}})};
}

Terms exponentials_less_max(Engine& engine, const TensorView& x, const Optional& start) {
  return {x, Formula::exponential, {}, engine.table({{x}, {Combine::max, Ending::extreme}, start})};
}

Fold fold_for(Engine& engine, Reduction reduction, const TensorView& x, const Optional& start,
              const ScatterOptions& options) {
  switch (reduction) {
    case Reduction::sum: return {{x}, {Combine::add, Ending::total}, start};
    case Reduction::mean: return {{x}, {Combine::add, Ending::mean}, start};
    case Reduction::mul: return {{x}, {Combine::multiply, Ending::product}, start};
    case Reduction::min: return {{x}, {Combine::min, Ending::extreme}, start};
    case Reduction::max: return {{x}, {Combine::max, Ending::extreme}, start};
    case Reduction::std:
      return {squares_about_mean(engine, x),
              {Combine::add, Ending::deviation, options.unbiased},
              start};
    default:
      return {exponentials_less_max(engine, x, start),
              {Combine::add, Ending::log_sum, false, options.eps},
              start};
  }
}

/// The terms of the gradient of mul, std or logsumexp, which are those that depend on `x`.
Terms gradient_terms(Engine& engine, Reduction reduction, const TensorView& grad,
                     const TensorView& x, const Optional& start, bool unbiased) {
  if (reduction == Reduction::mul) {  // dividing the product by x would fail at a zero
    const Fold others{
        {x, Formula::one_for_zero}, {Combine::multiply, Ending::product}, start, grad};
    return {x,
            Formula::product_gradient,
            {},
            engine.table(others),
            engine.table({{x, Formula::is_zero}})};
  }
  if (reduction == Reduction::std) {
    const Terms squares = squares_about_mean(engine, x);
    return {
        x,
        Formula::scaled_excess,
        {},
        squares.p,
        engine.table({squares, {Combine::add, Ending::deviation_slope, unbiased}, start, grad})};
  }
  Terms terms = exponentials_less_max(engine, x, start);
  terms.q = engine.table({terms, {Combine::add, Ending::log_sum_slope}, start, grad});
  return terms;
}

constexpr bool gradient_reads_src(Reduction reduction) {
  return reduction == Reduction::mul || reduction == Reduction::std ||
         reduction == Reduction::logsumexp;
}

// The next two functions take tensors that are arranged by the engine's grouping.

void reduce_with(Engine& engine, Reduction reduction, const TensorView& x,
                 const MutableTensorView& out, const ScatterOptions& options) {
  if (floats.contains(x.dtype) && (reduction == Reduction::sum || reduction == Reduction::mean)) {
    return engine.sum(x, out, reduction == Reduction::mean, options);
  }
  Fold fold =
      fold_for(engine, reduction, x, options.include_out ? Optional(out) : std::nullopt, options);
  fold.arg = options.arg;
  engine.fold(fold, out);
}

void expand_with(Engine& engine, Reduction reduction, const TensorView& grad,
                 const ScatterSaved& saved, const MutableTensorView& out) {
  if (has_arg(reduction) && saved.arg) {
    engine.place(grad, *saved.arg, out);
  } else if (gradient_reads_src(reduction) && saved.src) {
    engine.map(gradient_terms(engine, reduction, grad, *saved.src, saved.start, saved.unbiased),
               out);
  } else if (reduction == Reduction::mean) {
    const Fold over_count{{}, {Combine::add, Ending::mean}, grad};
    engine.spread(engine.table(over_count, out, grad.dtype), out);
  } else {
    engine.spread(grad, out);
  }
}

/// Checks one of the tensors that a backward pass was given.
void check_saved(Checks& check, const char* name, const Optional& saved, bool needed, DType dtype,
                 const Argument& like, const Argument& out) {
  if (needed && !saved) check.fail(name, " must be given for this reduction, got none");
  if (!saved) return;
  check.optional_tensor({name, saved, {dtype}, like->shape, nullptr, &like});
  check.separate(out, {name, *saved});
}

}  // namespace

void check_results_and_run(const Checked<ReduceInputs>& checked, const MutableTensorView& out,
                           const ScatterOptions& options, const Context& context) {
  Checks check = checked.checks();
  const TensorView& src = checked.inputs().rows.src;
  const ScatterIndex& index = checked.inputs().rows.index;
  const Reduction reduction = checked.inputs().reduction;
  const int axis = checked.specs();
  const TensorView written = out;
  const Argument result{"out", written};
  check.tensor_like(result, {"src", src});
  check_other_length(check, result, {"src", src}, axis, checked.inputs().rows.dim);
  check.writable(result, {{"src", src}});
  check_apart(check, result, index);
  if (options.arg) {
    if (!has_arg(reduction)) check.fail("arg must be left out except for min and max, got one");
    check.results({{"arg", options.arg, {DType::int64}, out.shape, nullptr, &result}},
                  {{"src", src}, result, {name_of(index), index.tensor}, {"plan", index.plan}});
  }

  const Grouping grouping = group(checked.op(), index, src.shape, axis, out.shape[axis]);
  if (element_count(out) == 0 && element_count(index.tensor) == 0) return;
  const TensorView x = grouping.arranged(src);
  const MutableTensorView target = grouping.arranged(out);
  ScatterOptions arranged = options;
  arranged.arg = grouping.arranged(options.arg);

  // Std is the one reduction that changes what `out` holds for an empty segment: it takes the root.
  if (!is_sparse(grouping) || (options.include_out && reduction == Reduction::std)) {
    return with_engine(grouping, context, [&](Engine& engine) {
      reduce_with(engine, reduction, x, target, arranged);
    });
  }
  with_used_segments(grouping, context, [&](Engine& engine, const on_cpu::UsedSegments& used) {
    const MutableTensorView values =
        options.include_out ? used.take(TensorView(target)) : used.room_for(target);
    ScatterOptions compact = options;
    if (arranged.arg) compact.arg = used.room_for(*arranged.arg);
    reduce_with(engine, reduction, x, values, compact);
    options.include_out ? used.put_back(values, target) : used.expand(values, target);
    if (compact.arg && arranged.arg) used.expand(*compact.arg, *arranged.arg);
  });
}

void check_results_and_run(const Checked<ExpandInputs>& checked, const MutableTensorView& out,
                           const ScatterSaved& saved, const Context& context) {
  Checks check = checked.checks();
  const ExpandInputs& inputs = checked.inputs();
  const ScatterIndex& index = inputs.index;
  const Reduction reduction = inputs.reduction;
  const int axis = checked.specs();
  const TensorView written = out;
  const Argument segments = inputs.argument();
  const Argument rows{inputs.gathers() ? "out" : "grad_src", written};
  check.tensor_like(rows, segments);
  check_other_length(check, rows, segments, axis, inputs.dim);
  check_index_fits(check, index, rows, axis, inputs.dim);
  check.writable(rows, {segments});
  check_apart(check, rows, index);
  check_saved(check, "saved.src", saved.src, gradient_reads_src(reduction), out.dtype, rows, rows);
  check_saved(check, "saved.start", saved.start, false, out.dtype, segments, rows);
  check_saved(check, "saved.arg", saved.arg, has_arg(reduction), DType::int64, segments, rows);

  const Grouping grouping = group(checked.op(), index, out.shape, axis, segments->shape[axis]);
  if (element_count(out) == 0) {
    // Bad pointers can be the very reason that there are no rows. A CPU's engine checks them first.
    const bool has_pointers = index.is_indptr && element_count(index.tensor) > 0;
    if (has_pointers && !is_gpu(out.device)) with_engine(grouping, context, [](Engine&) {});
    return;
  }
  const TensorView grad = grouping.arranged(inputs.segments);
  const MutableTensorView target = grouping.arranged(out);
  const ScatterSaved arranged{grouping.arranged(saved.src), grouping.arranged(saved.start),
                              grouping.arranged(saved.arg), saved.unbiased};

  // A gather reads only the slices that it needs anyway, unless it must first copy them all.
  const bool reads_in_place = inputs.gathers() && has_dense_tail(grad, grouping.row_axes());
  if (!is_sparse(grouping) || reads_in_place) {
    return with_engine(grouping, context, [&](Engine& engine) {
      expand_with(engine, reduction, grad, arranged, target);
    });
  }
  with_used_segments(grouping, context, [&](Engine& engine, const on_cpu::UsedSegments& used) {
    expand_with(engine, reduction, used.take(grad),
                {arranged.src, used.take(arranged.start), used.take(arranged.arg), saved.unbiased},
                target);
  });
}

}  // namespace scatter

void scatter_reduce(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                    Reduction reduction, int dim, const ScatterOptions& options,
                    const Context& context) {
  const Checked checked("scatter_reduce", scatter::ReduceInputs{{src, index, dim}, reduction});
  check_results_and_run(checked, out, options, context);
}

void scatter_mean(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                  int dim, const ScatterOptions& options, const Context& context) {
  const Checked checked(scatter::mean_name,
                        scatter::ReduceInputs{{src, {index}, dim}, Reduction::mean});
  check_results_and_run(checked, out, options, context);
}

void gather_segments(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     int dim, const Context& context) {
  const Checked checked("gather_segments", scatter::ExpandInputs{src, index, dim, Reduction::sum});
  check_results_and_run(checked, out, {}, context);
}

void scatter_reduce_backward(const TensorView& grad, const ScatterIndex& index,
                             const MutableTensorView& grad_src, Reduction reduction, int dim,
                             const ScatterSaved& saved, const Context& context) {
  const Checked checked("scatter_reduce_backward",
                        scatter::ExpandInputs{grad, index, dim, reduction});
  check_results_and_run(checked, grad_src, saved, context);
}

}  // namespace tilewright
