// Finds the codes, block scales and tensor scale of a row of an MX tensor.
#include "ops/mx/format/cpu/stored_rows.h"

#include "cpu/call.h"
#include "ops/mx/format/tensor_checks.h"

namespace tilewright::mx::on_cpu {

StoredRows::StoredRows(cpu::Call& call, const MXTensor& tensor)
    : format_(tensor.format),
      data_(call.input(tensor.data, 1), tensor.data.rank() - 1),
      scale_(call.input(used_scales(tensor), 1), tensor.data.rank() - 1) {
  if (const std::optional<TensorView> scales = row_scales(tensor)) {
    tensor_scale_.emplace(*scales, scales->rank());
  }
}

StoredRow StoredRows::at(int64_t row, int64_t col) const {
  // With the format known to the compiler, the divisions become shifts.
  return with_format(format_, [&]<MXFormat format>() -> StoredRow {
    return {format, data_.at<std::uint8_t>(row) + data_bytes(format, col),
            scale_.at<std::uint8_t>(row) + block_count(format, col),
            tensor_scale_ ? read<float>(tensor_scale_->at<std::byte>(row)) : 1};
  });
}

StoredMatrix StoredRows::part(Range rows, Range cols) const {
  const StoredRow first = at(rows.begin, cols.begin);
  return {.data = first.data,
          .data_stride = data_.offsets().stride(),
          .scale = first.scale,
          .scale_stride = scale_.offsets().stride(),
          .rows = rows.size(),
          .length = cols.size()};
}

}  // namespace tilewright::mx::on_cpu
