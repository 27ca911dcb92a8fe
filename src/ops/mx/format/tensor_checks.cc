// Checks that the parts of an MX tensor fit each other and their format, and makes views of them.
#include "ops/mx/format/tensor_checks.h"

#include <algorithm>

namespace tilewright::mx {
namespace {

constexpr DTypeSet plain_bytes{DType::uint8, DType::int8};

/// How many elements a row of `data` has room for.
int64_t capacity(const MXTensor& tensor) {
  return tensor.data.shape[tensor.data.rank() - 1] * (8 / describe(tensor.format).bits());
}

int64_t length(const MXTensor& tensor) { return tensor.k.value_or(capacity(tensor)); }

Dims rows_of(const MXTensor& tensor) { return slice(tensor.data.shape, 0, tensor.data.rank() - 1); }

void check_length(const Checks& check, const PartNames& names, const MXTensor& tensor) {
  const Format format = describe(tensor.format);
  const int64_t k = length(tensor);
  const int64_t room = capacity(tensor);
  if (k < 0 || k > room || data_bytes(tensor.format, k) != data_bytes(tensor.format, room)) {
    const bool may_be_odd = format.bits() == 4 && format.allows_partial_block && room > 0;
    check.fail(names.k, " must be ", may_be_odd ? text(room - 1, " or ") : "", room, " for ",
               format.name, ' ', names.data, ' ', tensor.data.shape, ", got ", k);
  }
  if (!format.allows_partial_block && k % format.block != 0) {
    check.fail(names.k, " must be a multiple of ", format.block, " for ", format.name, ", got ", k,
               " with ", names.data, ' ', tensor.data.shape);
  }
}

void check_scale_shape(const Checks& check, const PartNames& names, const MXTensor& tensor) {
  const int last = tensor.data.rank() - 1;
  const Dims& shape = tensor.scale.shape;
  const int64_t blocks = block_count(tensor.format, length(tensor));
  if (shape.size() != last + 1 ||
      !std::equal(shape.begin(), shape.end() - 1, tensor.data.shape.begin()) ||
      shape[last] < blocks) {
    check.fail(names.scale, " must have shape ", appended(rows_of(tensor), blocks),
               ", or longer rows, to match ", name_of(tensor.format), ' ', names.data, ' ',
               tensor.data.shape, ", got ", shape);
  }
}

bool broadcasts_to(const Dims& shape, const Dims& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.begin(), shape.end(), target.end() - shape.size(),
                    [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; });
}

void check_tensor_scale(Checks& check, const PartNames& names, const MXTensor& tensor) {
  const Format format = describe(tensor.format);
  if (!tensor.tensor_scale) {
    if (format.has_tensor_scale) check.fail(names.tensor_scale, " must be given for ", format.name);
    return;
  }
  if (!format.has_tensor_scale) {
    check.fail(names.tensor_scale, " must not be given for ", format.name, ", which has none");
  }
  check.tensor({names.tensor_scale, *tensor.tensor_scale}, {DType::float32});
  const Dims rows = rows_of(tensor);
  if (!broadcasts_to(tensor.tensor_scale->shape, rows)) {
    const bool has_matrices = rows.size() > 1;
    check.fail(names.tensor_scale, " must broadcast to ", rows, ", the rows of ", names.data, ' ',
               tensor.data.shape, ", got ", tensor.tensor_scale->shape,
               has_matrices ? text(" (one for each matrix is ",
                                   appended(slice(rows, 0, rows.size() - 1), 1), ')')
                            : "");
  }
}

}  // namespace

Dims check_tensor(Checks& check, const PartNames& names, const MXTensor& tensor) {
  if (std::ranges::find(all_formats, tensor.format) == all_formats.end()) {
    check.fail("the format of ", names.data, " must be an MXFormat, got ",
               static_cast<int>(tensor.format));
  }
  const Format format = describe(tensor.format);
  check.tensor({names.data, tensor.data}, plain_bytes | DTypeSet{format.data_dtype});
  check.tensor({names.scale, tensor.scale}, plain_bytes | DTypeSet{format.scale_dtype});
  check.min_rank({names.data, tensor.data}, 1, "[..., bytes]");
  check_length(check, names, tensor);
  check_scale_shape(check, names, tensor);
  check_tensor_scale(check, names, tensor);
  return logical_shape(tensor);
}

void check_separate(const Checks& check, const Argument& out, const PartNames& names,
                    const MXTensor& tensor) {
  check.separate(out, {names.data, tensor.data});
  check.separate(out, {names.scale, tensor.scale});
  if (tensor.tensor_scale) check.separate(out, {names.tensor_scale, *tensor.tensor_scale});
}

void list_parts(std::vector<OptionalArgument>& list, const PartNames& names,
                const MXTensor& tensor) {
  list.push_back({names.data, tensor.data});
  list.push_back({names.scale, tensor.scale});
  list.push_back({names.tensor_scale, tensor.tensor_scale});
}

Dims logical_shape(const MXTensor& tensor) {
  Dims shape = tensor.data.shape;
  shape[shape.size() - 1] = length(tensor);
  return shape;
}

TensorView used_scales(const MXTensor& tensor) {
  return narrowed(tensor.scale, block_count(tensor.format, length(tensor)));
}

std::optional<TensorView> row_scales(const MXTensor& tensor) {
  if (!tensor.tensor_scale) return std::nullopt;
  const TensorView& given = *tensor.tensor_scale;
  const Dims rows = rows_of(tensor);
  Dims strides;
  for (int axis = given.rank() - rows.size(); axis < given.rank(); ++axis) {
    strides.push_back(axis >= 0 && given.shape[axis] != 1 ? given.strides[axis] : 0);
  }
  return TensorView(given.data, given.dtype, rows, strides, given.device);
}

}  // namespace tilewright::mx
