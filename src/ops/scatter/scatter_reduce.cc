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
  with_engine(grouping, context, [&](Engine& engine) {
    const TensorView x = grouping.arranged(src);
    const MutableTensorView target = grouping.arranged(out);
    if (floats.contains(src.dtype) &&
        (reduction == Reduction::sum || reduction == Reduction::mean)) {
      return engine.sum(x, target, reduction == Reduction::mean, options);
    }
    Fold fold = fold_for(engine, reduction, x,
                         options.include_out ? Optional(target) : std::nullopt, options);
    fold.arg = grouping.arranged(options.arg);
    engine.fold(fold, target);
  });
}

void reduce(const char* op, const TensorView& src, const ScatterIndex& index,
            const MutableTensorView& out, Reduction reduction, int dim,
            const ScatterOptions& options, const Context& context) {
  const Checked checked(op, ReduceInputs{{src, index, dim}, reduction});
  check_results_and_run(checked, out, options, context);
}

void reduce_backward(const char* op, const TensorView& src, const ScatterIndex& index,
                     const MutableTensorView& out, Reduction reduction, int dim,
                     const ScatterSaved& saved, const Context& context) {
  Checks check(op);
  const bool gathers = reduction == Reduction::sum;
  const bool needs_src = !gathers && reduction != Reduction::mean && !has_arg(reduction);
  const TensorView written = out;
  const Argument segments{gathers ? "src" : "grad", src};
  const Argument rows{gathers ? "out" : "grad_src", written};
  check.tensor(segments, gathers ? numbers : reals);
  check.tensor_like(rows, segments);
  check_other_length(check, rows, segments, check.axis(dim, segments), dim);
  const int axis = check_index(check, index, rows, dim);
  check.writable(rows, {segments});
  check_apart(check, rows, index);
  check_saved(check, "saved.src", saved.src, needs_src, src.dtype, rows, rows);
  check_saved(check, "saved.start", saved.start, false, src.dtype, segments, rows);
  check_saved(check, "saved.arg", saved.arg, has_arg(reduction), DType::int64, segments, rows);

  const Grouping grouping = group(op, index, out.shape, axis, src.shape[axis]);
  if (element_count(out) == 0) {
    // Bad pointers can be the very reason that there are no rows. A CPU's engine checks them first.
    const bool has_pointers = index.is_indptr && element_count(index.tensor) > 0;
    if (has_pointers && !is_gpu(out.device)) with_engine(grouping, context, [](Engine&) {});
    return;
  }
  with_engine(grouping, context, [&](Engine& engine) {
    const TensorView grad = grouping.arranged(src);
    const MutableTensorView target = grouping.arranged(out);
    if (has_arg(reduction) && saved.arg) {
      engine.place(grad, grouping.arranged(*saved.arg), target);
    } else if (needs_src && saved.src) {
      engine.map(gradient_terms(engine, reduction, grad, grouping.arranged(*saved.src),
                                grouping.arranged(saved.start), saved.unbiased),
                 target);
    } else {
      const Fold over_count{{}, {Combine::add, Ending::mean}, grad};
      engine.spread(gathers ? grad : engine.table(over_count, target, grad.dtype), target);
    }
  });
}

}  // namespace scatter

void scatter_reduce(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                    Reduction reduction, int dim, const ScatterOptions& options,
                    const Context& context) {
  scatter::reduce("scatter_reduce", src, index, out, reduction, dim, options, context);
}

void scatter_mean(const TensorView& src, const TensorView& index, const MutableTensorView& out,
                  int dim, const ScatterOptions& options, const Context& context) {
  scatter::reduce(scatter::mean_name, src, {index}, out, Reduction::mean, dim, options, context);
}

void gather_segments(const TensorView& src, const ScatterIndex& index, const MutableTensorView& out,
                     int dim, const Context& context) {
  scatter::reduce_backward("gather_segments", src, index, out, Reduction::sum, dim, {}, context);
}

void scatter_reduce_backward(const TensorView& grad, const ScatterIndex& index,
                             const MutableTensorView& grad_src, Reduction reduction, int dim,
                             const ScatterSaved& saved, const Context& context) {
  scatter::reduce_backward("scatter_reduce_backward", grad, index, grad_src, reduction, dim, saved,
                           context);
}

}  // namespace tilewright
