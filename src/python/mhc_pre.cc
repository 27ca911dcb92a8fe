// The exports to Python of the steps of a hyper-connection that come before a sublayer.
#include "ops/mhc/pre/pre_backward.h"
#include "ops/mhc/pre/pre_checked.h"
#include "ops/mhc/reduce/reduce.h"
#include "ops/mhc/sinkhorn/sinkhorn_checked.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

/// The tensors that a call returns, in the order in which they are added.
class Results {
 public:
  explicit Results(Call& call) : call_(call) {}

  MutableTensorView add(const ResultSpec& spec) {
    const Call::Output out = call_.allocate(spec);
    objects_.append(out.object);
    return out.view;
  }

  MutableTensorView add_like(const TensorView& input) { return add({input.dtype, input.shape}); }

  std::nullopt_t add_none() {
    objects_.append(nb::none());
    return std::nullopt;
  }

  /// Calls `body(context)` to write the tensors. Returns a lone tensor by itself, and several as a
  /// tuple.
  template <class Body>
  nb::object written_by(Body body) {
    call_.run(body);
    if (objects_.size() == 1) return objects_[0];
    return nb::tuple(objects_);
  }

 private:
  Call& call_;
  nb::list objects_;
};

MhcOptions options_of(const Call& call, nb::handle iters, nb::handle eps) {
  return {.iters = call.small_integer("iters", iters),
          .eps = static_cast<float>(call.number("eps", eps))};
}

mhc::PreInputs inputs_of(Call& call, nb::handle x, const nb::tuple& connection) {
  const auto [weight, scale, bias, iters, eps, norm_eps] = items_of<6>(connection);
  MhcOptions options = options_of(call, iters, eps);
  options.norm_eps = static_cast<float>(call.number("norm_eps", norm_eps));
  return {call.input("x", x),
          {call.input("weight", weight), call.input("scale", scale), call.input("bias", bias)},
          options};
}

/// Adds h_post and h_res, unless the weight is that of a model's head. A PyTorch operator needs a
/// fixed number of results, so with `for_backward` a head gets None for both, and the projection
/// that the backward pass reads comes last.
MhcCoefficients add_last_results(Results& results, const Checked<mhc::PreInputs>& checked,
                                 bool for_backward) {
  const mhc::PreSpecs& specs = checked.specs();
  MhcCoefficients out;
  if (!checked.inputs().shape().is_head()) {
    out.h_post = results.add(specs.gates);
    out.h_res = results.add(specs.h_res);
  } else if (for_backward) {
    out.h_post = results.add_none();
    out.h_res = results.add_none();
  }
  if (for_backward) out.projection = results.add(specs.projection);
  return out;
}

nb::object sinkhorn(nb::handle logits, nb::handle iters, nb::handle eps) {
  Call call(mhc::sinkhorn_name);
  const MhcOptions options = options_of(call, iters, eps);
  const Checked checked(mhc::sinkhorn_name,
                        mhc::SinkhornJob{call.input("logits", logits), options});
  Results results(call);
  const MutableTensorView out = results.add(checked.specs());
  return results.written_by(
      [&](const Context& context) { check_results_and_run(checked, out, context); });
}

nb::object sinkhorn_backward(nb::handle grad_object, nb::handle logits_object, nb::handle iters,
                             nb::handle eps) {
  Call call(mhc::sinkhorn_backward_name);
  const MhcOptions options = options_of(call, iters, eps);
  const TensorView grad = call.input("grad", grad_object);
  const TensorView logits = call.input("logits", logits_object);
  Results results(call);
  const MutableTensorView out = results.add_like(logits);
  return results.written_by(
      [&](const Context& context) { mhc_sinkhorn_backward(grad, logits, out, options, context); });
}

nb::object reduce(nb::handle x, nb::handle h_pre) {
  Call call(mhc::reduce_name);
  const mhc::ReduceInputs in{call.input("x", x), call.input("h_pre", h_pre)};
  const Checked checked(mhc::reduce_name, in);
  Results results(call);
  const MutableTensorView out = results.add(checked.specs());
  return results.written_by(
      [&](const Context& context) { check_results_and_run(checked, out, context); });
}

nb::object reduce_backward(nb::handle grad_object, nb::handle x, nb::handle h_pre) {
  Call call(mhc::reduce_backward_name);
  const TensorView grad = call.input("grad", grad_object);
  const mhc::ReduceInputs in{call.input("x", x), call.input("h_pre", h_pre)};
  Results results(call);
  const MhcReduceGradients out{results.add_like(in.x), results.add_like(in.h_pre)};
  return results.written_by(
      [&](const Context& context) { mhc_reduce_backward(grad, in.x, in.h_pre, out, context); });
}

nb::object coefficients(nb::handle x, const nb::tuple& connection, bool for_backward) {
  Call call(mhc::coefficients_name);
  const Checked checked(mhc::coefficients_name, inputs_of(call, x, connection));
  Results results(call);
  const MutableTensorView h_pre = results.add(checked.specs().gates);
  MhcCoefficients out = add_last_results(results, checked, for_backward);
  out.h_pre = h_pre;
  return results.written_by(
      [&](const Context& context) { check_results_and_run(checked, {out}, context); });
}

nb::object pre(nb::handle x, const nb::tuple& connection, bool for_backward) {
  Call call(mhc::pre_name);
  const Checked checked(mhc::pre_name, inputs_of(call, x, connection));
  Results results(call);
  const MutableTensorView h_in = results.add(checked.specs().h_in);
  const MhcCoefficients out = add_last_results(results, checked, for_backward);
  return results.written_by(
      [&](const Context& context) { check_results_and_run(checked, {out, h_in}, context); });
}

nb::object post_pre(nb::handle x, nb::handle h_res, nb::handle h_out, nb::handle h_post,
                    const nb::tuple& connection, bool for_backward) {
  Call call(mhc::post_pre_name);
  const mhc::PreInputs in = inputs_of(call, x, connection);
  const mhc::PostInputs post{in.x, call.optional_input("h_res", h_res), call.input("h_out", h_out),
                             call.input("h_post", h_post)};
  const Checked checked(mhc::post_pre_name, in);
  Results results(call);
  const MutableTensorView new_x = results.add_like(in.x);
  const MutableTensorView h_in = results.add(checked.specs().h_in);
  const MhcCoefficients out = add_last_results(results, checked, for_backward);
  return results.written_by([&](const Context& context) {
    check_results_and_run(checked, {out, h_in, mhc::PostStep{post, new_x}}, context);
  });
}

/// Any of `grads` may be None. Returns the gradients of x, weight, scale and bias. That of weight
/// costs the most, and is None unless `of_weight` asks for it.
nb::object pre_backward(const nb::tuple& grads, nb::handle x, nb::handle projection_object,
                        const nb::tuple& connection, bool of_weight) {
  Call call(mhc::pre_backward_name);
  const mhc::PreInputs in = inputs_of(call, x, connection);
  const TensorView projection = call.input("projection", projection_object);
  const auto [of_x, of_h_in, of_h_pre, of_h_post, of_h_res] = items_of<5>(grads);
  const MhcIncomingGradients grad{
      call.optional_input("grad.x", of_x), call.optional_input("grad.h_in", of_h_in),
      call.optional_input("grad.h_pre", of_h_pre), call.optional_input("grad.h_post", of_h_post),
      call.optional_input("grad.h_res", of_h_res)};
  const auto& [weight, scale, bias] = in.parameters;
  Results results(call);
  const MhcPreGradients out{
      results.add_like(in.x),
      of_weight ? std::optional(results.add_like(weight)) : results.add_none(),
      results.add_like(scale), results.add_like(bias)};
  return results.written_by([&](const Context& context) {
    mhc_pre_backward(grad, in.x, in.parameters, projection, out, in.options, context);
  });
}

nb::tuple pre_reference(nb::handle x, const nb::tuple& connection) {
  Call call(mhc::pre_name);
  const Checked checked(mhc::pre_name, inputs_of(call, x, connection));
  const mhc::PreReference out = reference(checked.inputs());
  return nb::make_tuple(to_python(out.h_in), to_python(out.h_post), to_python(out.h_res));
}

const Exports exports([](nb::module_& module) {
  define(module, sinkhorn, "mhc_sinkhorn(logits: SameKind, iters: int, eps: float) -> SameKind");
  define(module, sinkhorn_backward,
         "mhc_sinkhorn_backward(grad: SameKind, logits: Tensor, iters: int, eps: float) "
         "-> SameKind");
  define(module, reduce, "mhc_reduce(x: SameKind, h_pre: Tensor) -> SameKind");
  define(module, reduce_backward,
         "mhc_reduce_backward(grad: SameKind, x: Tensor, h_pre: Tensor) "
         "-> tuple[SameKind, SameKind]");
  define(module, coefficients,
         "mhc_coefficients(x: Tensor, connection: Connection, for_backward: bool) "
         "-> OneOrSeveral");
  define(module, pre,
         "mhc_pre(x: Tensor, connection: Connection, for_backward: bool) -> OneOrSeveral");
  define(module, post_pre,
         "mhc_post_pre(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, "
         "connection: Connection, for_backward: bool) -> OneOrSeveral");
  define(module, pre_backward,
         "mhc_pre_backward(grads: tuple[Tensor | None, ...], x: SameKind, projection: Tensor, "
         "connection: Connection, of_weight: bool) "
         "-> tuple[SameKind, SameKind | None, SameKind, SameKind]");
  define(module, pre_reference,
         "mhc_pre_reference(x: Array, connection: Connection) -> tuple[bytes, bytes, bytes]");
});

}  // namespace
}  // namespace tilewright::python
