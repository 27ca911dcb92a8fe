// The MX family's exports to Python.
#include "ops/mx/convert/convert_plan.h"
#include "ops/mx/convert/cuda/convert_cuda_plan.h"
#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cpu/engine.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/products_checked.h"
#include "python/exports.h"
#include "python/mx_format.h"

namespace tilewright::python {
namespace {

using namespace mx;

const char* scale_type_name(ScaleType type) {
  switch (type) {
    case ScaleType::e8m0: return "e8m0";
    case ScaleType::e4m3: return "e4m3";
  }
  __builtin_unreachable();
}

/// The description of each format, as the keywords of Python's `FormatDescription`.
nb::list format_table() {
  nb::list table;
  for (const MXFormat each : all_formats) {
    const Format format = describe(each);
    nb::dict row;
    row["name"] = format.name;
    row["bits"] = format.bits();
    row["block"] = format.block;
    row["scale_type"] = scale_type_name(format.scale);
    row["has_tensor_scale"] = format.has_tensor_scale;
    row["allows_partial_block"] = format.allows_partial_block;
    table.append(row);
  }
  return table;
}

/// Python passes an MXTensor as the tuple of its parts.
MXTensor tensor_of(Call& call, const PartNames& names, nb::handle parts) {
  const auto [data, scale, format, k, tensor_scale] = items_of<5>(parts);
  return {.data = call.input(names.data, data),
          .scale = call.input(names.scale, scale),
          .format = format_of(call, format),
          .k = optional_integer(call, names.k, k),
          .tensor_scale = call.optional_input(names.tensor_scale, tensor_scale)};
}

/// Checks the parts of a new MXTensor, and returns its length K.
int64_t check_parts(nb::handle parts) {
  constexpr PartNames names{"data", "scale", "k", "tensor_scale"};
  Call call("MXTensor");
  Checks check = call.check();
  const Dims shape = check_tensor(check, names, tensor_of(call, names, parts));
  return shape[shape.size() - 1];
}

ScaleRounding rounding_of(const Call& call, nb::handle rounding) {
  return call.choice<ScaleRounding>("scale_rounding", rounding, {"floor", "ceil", "rceil", "even"});
}

/// Returns the parts of an MXTensor. Only the benchmark passes `data_out` and `scale_out`.
nb::tuple quantize(nb::handle x_object, nb::handle format_object, nb::handle rounding_object,
                   nb::handle data_out, nb::handle scale_out) {
  Call call(quantize_name);
  const TensorView x = call.input("x", x_object);
  const MXFormat format = format_of(call, format_object);
  const ScaleRounding rounding = rounding_of(call, rounding_object);
  const Checked checked(quantize_name, QuantizeInputs{x});
  const QuantizedSpec spec = quantized_spec(checked, format);
  const Call::Output data = call.output(data_out, [&] { return spec.data; });
  const Call::Output scale = call.output(scale_out, [&] { return spec.scale; });
  const int64_t k = x.shape[x.rank() - 1];
  MutableMXTensor out{data.view, scale.view, format, k};
  nb::object tensor_scale = nb::none();
  if (spec.tensor_scale) {
    const Call::Output allocated = call.allocate(*spec.tensor_scale);
    tensor_scale = allocated.object;
    out.tensor_scale = allocated.view;
  }
  call.run([&](const Context& context) { check_results_and_run(checked, out, rounding, context); });
  return nb::make_tuple(data.object, scale.object, format_object, k, tensor_scale);
}

nb::object dequantize(nb::handle parts, nb::handle dtype_object) {
  Call call(dequantize_name);
  const DequantizeInputs inputs{tensor_of(call, TILEWRIGHT_PARTS_OF("t"), parts)};
  const DType dtype =
      dtype_object.is_none() ? DType::float32 : call.dtype("dtype", dtype_object, floats);
  const Checked checked(dequantize_name, inputs);
  const Call::Output out = call.allocate({dtype, checked.specs()});
  call.run([&](const Context& context) { check_results_and_run(checked, out.view, context); });
  return out.object;
}

/// `a_parts` holds the parts of `a` if that is an MXTensor, and is None for plain activations.
MatmulInputs inputs_of(Call& call, nb::handle a, nb::handle a_parts, nb::handle b,
                       nb::handle bias) {
  return {a_parts.is_none() ? Activations(call.input("a", a))
                            : Activations(tensor_of(call, TILEWRIGHT_PARTS_OF("a"), a_parts)),
          tensor_of(call, TILEWRIGHT_PARTS_OF("b"), b),
          {.bias = call.optional_input("bias", bias)}};
}

Precision precision_of(const Call& call, nb::handle precision) {
  return call.choice<Precision>("precision", precision, {"exact", "fast"});
}

/// The caller's `out`, or a new tensor of `shape()`, whose dtype is `out_dtype` or else float32.
template <class ShapeOf>
Call::Output result_of(Call& call, nb::handle out_dtype, nb::handle out_object, ShapeOf shape) {
  const DType dtype =
      out_dtype.is_none() ? DType::float32 : call.dtype("out_dtype", out_dtype, floats);
  Call::Output out = call.output(out_object, [&] { return ResultSpec{dtype, shape()}; });
  if (!out_dtype.is_none() && out.view.dtype != dtype) {
    call.check().fail<TypeError>("out must have dtype ", dtype, " to match out_dtype, got ",
                                 out.view.dtype);
  }
  return out;
}

/// Allocates a gradient, and points `view` at it. The caller passes None as the dtype of a gradient
/// that it does not want, and then gets None.
nb::object new_gradient(Call& call, const char* dtype_name, nb::handle dtype, const Dims& shape,
                        std::optional<MutableTensorView>& view) {
  if (dtype.is_none()) return nb::none();
  const Call::Output out = call.allocate({call.dtype(dtype_name, dtype, floats), shape});
  view = out.view;
  return out.object;
}

nb::object multiply(nb::handle a, nb::handle a_parts, nb::handle b, nb::handle bias,
                    nb::handle out_dtype, nb::handle precision, nb::handle out_object) {
  Call call(matmul_name);
  MatmulInputs inputs = inputs_of(call, a, a_parts, b, bias);
  inputs.options.precision = precision_of(call, precision);
  LazilyChecked checked(matmul_name, inputs);
  const Call::Output out =
      result_of(call, out_dtype, out_object, [&] { return checked.get().specs(); });
  call.run(
      [&](const Context& context) { check_results_and_run(checked.get(), out.view, context); });
  return out.object;
}

nb::object multiply_groups(nb::handle a, nb::handle a_parts, nb::handle b, nb::handle offsets,
                           nb::handle bias, nb::handle out_dtype, nb::handle precision,
                           nb::handle out_object) {
  Call call(grouped_name);
  GroupedInputs inputs{inputs_of(call, a, a_parts, b, bias), call.input("offsets", offsets)};
  inputs.product.options.precision = precision_of(call, precision);
  LazilyChecked checked(grouped_name, inputs);
  const Call::Output out =
      result_of(call, out_dtype, out_object, [&] { return checked.get().specs(); });
  call.run(
      [&](const Context& context) { check_results_and_run(checked.get(), out.view, context); });
  return out.object;
}

/// Returns the gradients of a and bias. The product was a grouped one unless `offsets` is None.
nb::tuple multiply_backward(nb::handle grad_object, nb::handle b_parts, nb::handle offsets_object,
                            nb::handle a_dtype, nb::handle bias_dtype) {
  Call call(offsets_object.is_none() ? backward_name : grouped_backward_name);
  const TensorView grad = call.input("grad", grad_object);
  const MXTensor b = tensor_of(call, TILEWRIGHT_PARTS_OF("b"), b_parts);
  const std::optional<TensorView> offsets = call.optional_input("offsets", offsets_object);
  const auto gradients_of = [&](const auto& checked) {
    const GradientShapes& shapes = checked.specs();
    MatmulGradients out;
    const nb::object a = new_gradient(call, "a_dtype", a_dtype, shapes.a, out.a);
    const nb::object bias = new_gradient(call, "bias_dtype", bias_dtype, shapes.bias, out.bias);
    call.run([&](const Context& context) { check_results_and_run(checked, out, context); });
    return nb::make_tuple(a, bias);
  };
  if (!offsets) return gradients_of(Checked(backward_name, BackwardInputs{grad, b}));
  return gradients_of(Checked(grouped_backward_name, GroupedBackwardInputs{grad, b, *offsets}));
}

float real_of(const Call& call, const char* name, nb::handle object) {
  float value = 0;
  if (!nb::try_cast(object, value)) {
    call.check().fail<TypeError>(name, " must be a number, got ", nb::inst_name(object).c_str());
  }
  return value;
}

/// `block` holds the inputs that the forward and the backward pass of an expert block share.
ExpertsInputs block_of(Call& call, nb::handle block) {
  const auto [x, index, weight, gate, up, down, gate_bias, up_bias, down_bias, alpha, limit,
              up_offset, first_expert, total_experts] = items_of<14>(block);
  return {call.input("x", x),
          call.input("index", index),
          call.input("weight", weight),
          {.gate = tensor_of(call, TILEWRIGHT_PARTS_OF("gate"), gate),
           .up = tensor_of(call, TILEWRIGHT_PARTS_OF("up"), up),
           .down = tensor_of(call, TILEWRIGHT_PARTS_OF("down"), down),
           .gate_bias = call.optional_input("gate_bias", gate_bias),
           .up_bias = call.optional_input("up_bias", up_bias),
           .down_bias = call.optional_input("down_bias", down_bias),
           .activation = {real_of(call, "alpha", alpha), real_of(call, "limit", limit),
                          real_of(call, "up_offset", up_offset)},
           .first_expert = call.integer("first_expert", first_expert),
           .total_experts = optional_integer(call, "total_experts", total_experts)}};
}

nb::object run_experts(nb::handle block, nb::handle out_dtype, nb::handle precision_object) {
  Call call(experts_name);
  const ExpertsInputs in = block_of(call, block);
  const Precision precision = precision_of(call, precision_object);
  const Call::Output out = result_of(call, out_dtype, nb::none(), [&] { return in.x.shape; });
  call.run([&](const Context& context) {
    mx_experts(in.x, in.index, in.weight, in.experts, out.view, precision, context);
  });
  return out.object;
}

/// Returns the gradients of x and weight.
nb::tuple run_experts_backward(nb::handle grad_object, nb::handle block, nb::handle x_dtype,
                               nb::handle weight_dtype) {
  Call call(experts_backward_name);
  const TensorView grad = call.input("grad", grad_object);
  const ExpertsInputs in = block_of(call, block);
  ExpertGradients out;
  const nb::object x = new_gradient(call, "x_dtype", x_dtype, in.x.shape, out.x);
  const nb::object weight =
      new_gradient(call, "weight_dtype", weight_dtype, in.weight.shape, out.weight);
  call.run([&](const Context& context) {
    mx_experts_backward(grad, in.x, in.index, in.weight, in.experts, out, context);
  });
  return nb::make_tuple(x, weight);
}

nb::bytes multiply_reference(nb::handle a, nb::handle a_parts, nb::handle b, nb::handle bias) {
  Call call(matmul_name);
  const MatmulInputs inputs = inputs_of(call, a, a_parts, b, bias);
  matmul_result_shape(inputs);
  return to_python(matmul_reference(inputs));
}

nb::tuple run_quantize_reference(nb::handle x_object, nb::handle format, nb::handle rounding) {
  Call call(quantize_name);
  const TensorView x = call.input("x", x_object);
  quantized_spec(x, format_of(call, format));
  const QuantizedBytes out =
      quantize_reference(x, format_of(call, format), rounding_of(call, rounding));
  const auto bytes = [](const auto& array) {
    return nb::bytes(array.size() > 0 ? &array[0] : nullptr,
                     static_cast<std::size_t>(array.size()) * sizeof(array[0]));
  };
  return nb::make_tuple(bytes(out.data), bytes(out.scale), bytes(out.tensor_scale));
}

template <const char* const& op>
nb::dict conversion_plan(int64_t rows, int64_t k, const std::string& dtype, int64_t workers,
                         int64_t fast_memory) {
  return to_python(
      make_conversion_plan(op, rows, k, dtype_from(dtype), {workers, fast_memory}).summary(op));
}

template <const char* const& op>
nb::dict conversion_cuda_plan(int64_t rows, int64_t k, const std::string& /*dtype*/,
                              Override multiprocessors, Override shared_memory) {
  return to_python(on_cuda::make_cuda_conversion_plan(op, rows, k).summary(),
                   gpu_to_plan_for(multiprocessors, shared_memory));
}

nb::dict matmul_plan(int64_t m, int64_t n, int64_t k, int64_t workers, int64_t fast_memory) {
  const on_cpu::ProductKind kind{
      on_cpu::Direction::forward, MXFormat::e2m1, 1, Precision::exact, {m, n, k}};
  const Geometry geometry = on_cpu::choose_engine(kind, cpu::machine()).geometry;
  return to_python(make_matmul_plan(kind.shape, geometry, {workers, fast_memory}).summary());
}

nb::dict matmul_cuda_plan(int64_t m, int64_t n, int64_t k, Override multiprocessors,
                          Override shared_memory) {
  const cuda::Gpu gpu = gpu_to_plan_for(multiprocessors, shared_memory);
  return to_python(mx::on_cuda::make_cuda_matmul_plan({.shape = {m, n, k}}, gpu).summary(), gpu);
}

const Exports exports([](nb::module_& module) {
  define(module, format_table, "mx_formats() -> list[dict[str, Any]]");
  define(module, check_parts, "mx_check(parts: UncheckedParts) -> int");
  define(module, quantize,
         "mx_quantize(x: SameKind, format: str, scale_rounding: str, data_out: Tensor | None, "
         "scale_out: Tensor | None) -> Parts[SameKind]");
  define(module, dequantize, "mx_dequantize(t: Parts[SameKind], dtype: DType | None) -> SameKind");
  define(module, multiply,
         "mx_matmul(a: object, a_parts: Parts[SameKind] | None, b_parts: Parts[Tensor], "
         "bias: Tensor | None, out_dtype: DType | None, precision: str, out: SameKind | None) "
         "-> SameKind");
  define(module, multiply_groups,
         "mx_grouped_matmul(a: object, a_parts: Parts[SameKind] | None, b_parts: Parts[Tensor], "
         "offsets: Tensor, bias: Tensor | None, out_dtype: DType | None, precision: str, "
         "out: SameKind | None) -> SameKind");
  define(module, multiply_backward,
         "mx_matmul_backward(grad: SameKind, b_parts: Parts[Tensor], offsets: Tensor | None, "
         "a_dtype: DType | None, bias_dtype: DType | None) "
         "-> tuple[SameKind | None, SameKind | None]");
  define(module, run_experts,
         "mx_experts(block: ExpertBlock[SameKind], out_dtype: DType | None, precision: str) "
         "-> SameKind");
  define(module, run_experts_backward,
         "mx_experts_backward(grad: SameKind, block: tuple[object, ...], "
         "x_dtype: DType | None, weight_dtype: DType | None) "
         "-> tuple[SameKind | None, SameKind | None]");
  define(module, multiply_reference,
         "mx_matmul_reference(a: Array | None, a_parts: UncheckedParts | None, "
         "b_parts: UncheckedParts, bias: Array | None) -> bytes");
  define(module, run_quantize_reference,
         "mx_quantize_reference(x: Array, format: str, scale_rounding: str) "
         "-> tuple[bytes, bytes, bytes]");
  define(module, conversion_plan<quantize_name>,
         "mx_quantize_plan(rows: int, k: int, dtype: str, workers: int, fast_memory: int) "
         "-> Plan");
  define(module, conversion_plan<dequantize_name>,
         "mx_dequantize_plan(rows: int, k: int, dtype: str, workers: int, fast_memory: int) "
         "-> Plan");
  define(module, matmul_plan,
         "mx_matmul_plan(m: int, n: int, k: int, workers: int, fast_memory: int) -> Plan");
  define(module, conversion_cuda_plan<quantize_name>,
         "mx_quantize_cuda_plan(rows: int, k: int, dtype: str, multiprocessors: int | None, "
         "shared_memory: int | None) -> Plan");
  define(module, conversion_cuda_plan<dequantize_name>,
         "mx_dequantize_cuda_plan(rows: int, k: int, dtype: str, multiprocessors: int | None, "
         "shared_memory: int | None) -> Plan");
  define(module, matmul_cuda_plan,
         "mx_matmul_cuda_plan(m: int, n: int, k: int, multiprocessors: int | None, "
         "shared_memory: int | None) -> Plan");
});

}  // namespace
}  // namespace tilewright::python
