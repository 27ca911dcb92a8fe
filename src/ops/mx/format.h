// The checks that every MX argument passes.
#pragma once

#include <string_view>

#include "core/checks.h"
#include "ops/mx/encoding.h"

namespace tilewright::mx {

std::string_view name_of(MXFormat format);

/// What an MX argument's parts are called in messages.
struct PartNames {
  const char* data;
  const char* scale;
  const char* k;
};

/// Returns the shape that the tensor stands for, [..., K].
Dims check_tensor(Checks& check, const PartNames& names, const MXTensor& tensor);

/// The same, for one that has passed the check.
Dims logical_shape(const MXTensor& tensor);

/// Its scales without the spare ones.
TensorView used_scales(const MXTensor& tensor);

}  // namespace tilewright::mx
