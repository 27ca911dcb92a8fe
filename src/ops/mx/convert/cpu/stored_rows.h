#pragma once

#include "cpu/call.h"
#include "ops/mx/convert/cpu/convert_kernels.h"

namespace tilewright::mx {

/// Copies the data or the scales only if their last axis has gaps.
PackedRows packed_rows(cpu::Call& call, const MXTensor& tensor);

}  // namespace tilewright::mx
