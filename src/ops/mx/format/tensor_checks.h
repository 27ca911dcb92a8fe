// The checks that every MX argument passes, and the views of one that has passed them.
#pragma once

#include <vector>

#include "core/checks.h"
#include "ops/mx/format/mx_format.h"

namespace tilewright::mx {

/// What an MX argument's parts are called in messages.
struct PartNames {
  const char* data;
  const char* scale;
  const char* k;
  const char* tensor_scale;
};

/// The names for an argument called `name`, which is a string literal.
#define TILEWRIGHT_PARTS_OF(name) \
  ::tilewright::mx::PartNames{name ".data", name ".scale", name ".k", name ".tensor_scale"}

/// Returns the shape that the tensor stands for, [..., K].
Dims check_tensor(Checks& check, const PartNames& names, const MXTensor& tensor);

/// Checks that `out` shares no element with any part of `tensor`.
void check_separate(const Checks& check, const Argument& out, const PartNames& names,
                    const MXTensor& tensor);

/// Adds each part of `tensor` to a list of arguments, which then refers to it.
void list_parts(std::vector<OptionalArgument>& list, const PartNames& names,
                const MXTensor& tensor);

/// The shape that the tensor stands for, [..., K].
Dims logical_shape(const MXTensor& tensor);

/// The block scales, without any spare bytes at the end of each row.
TensorView used_scales(const MXTensor& tensor);

/// The tensor scale, if there is one, broadcast to a float32 for each row: [..., N].
std::optional<TensorView> row_scales(const MXTensor& tensor);

}  // namespace tilewright::mx
