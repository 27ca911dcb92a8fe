#include "ops/mx/format.h"

namespace tilewright::mx {
namespace {

constexpr DTypeSet plain_bytes{DType::uint8, DType::int8};

constexpr DType native_dtype(MXFormat format) {
  switch (format) {
    case MXFormat::e4m3: return DType::float8_e4m3fn;
    case MXFormat::e5m2: return DType::float8_e5m2;
    default: return DType::float4_e2m1fn_x2;
  }
}

int64_t capacity(const MXTensor& tensor) {
  return tensor.data.shape[tensor.data.rank() - 1] * (tensor.format == MXFormat::e2m1 ? 2 : 1);
}

}  // namespace

std::string_view name_of(MXFormat format) {
  switch (format) {
    case MXFormat::e4m3: return "e4m3";
    case MXFormat::e5m2: return "e5m2";
    default: return "e2m1";
  }
}

Dims logical_shape(const MXTensor& tensor) {
  return narrowed(tensor.data, tensor.k.value_or(capacity(tensor))).shape;
}

TensorView used_scales(const MXTensor& tensor) {
  return narrowed(tensor.scale, block_count(tensor.k.value_or(capacity(tensor))));
}

Dims check_tensor(Checks& check, const PartNames& names, const MXTensor& tensor) {
  const Argument data{names.data, tensor.data};
  const Argument scale{names.scale, tensor.scale};
  check.tensor(data, plain_bytes | DTypeSet{native_dtype(tensor.format)});
  check.tensor(scale, plain_bytes | DTypeSet{DType::float8_e8m0fnu});
  check.min_rank(data, 1, "[..., bytes]");

  const int last = data->rank() - 1;
  const Dims shape = logical_shape(tensor);
  const int64_t k = shape[last];
  if (k < 0 || k > capacity(tensor) || data_bytes(tensor.format, k) != data->shape[last]) {
    const bool may_be_odd = tensor.format == MXFormat::e2m1 && capacity(tensor) > 0;
    check.fail(names.k, " must be ", may_be_odd ? text(capacity(tensor) - 1, " or ") : "",
               capacity(tensor), " for ", name_of(tensor.format), ' ', data.name, ' ', data->shape,
               ", got ", k);
  }
  const Dims rows = slice(shape, 0, last);
  if (scale->rank() != data->rank() || slice(scale->shape, 0, last) != rows ||
      scale->shape[last] < block_count(k)) {
    check.fail(scale.name, " must have shape ", appended(rows, block_count(k)),
               ", or longer rows, to match ", name_of(tensor.format), ' ', data.name, ' ',
               data->shape, ", got ", scale->shape);
  }
  return shape;
}

}  // namespace tilewright::mx
