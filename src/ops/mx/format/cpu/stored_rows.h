// The rows of an MX tensor, as the CPU's kernels read them.
#pragma once

#include "core/rows.h"
#include "ops/mx/format/mx_format.h"

namespace tilewright::cpu {
class Call;
}

namespace tilewright::mx::on_cpu {

/// A stored row, or the rest of one from the start of a block.
struct StoredRow {
  MXFormat format;
  const std::uint8_t* data;
  const std::uint8_t* scale;
  float tensor_scale;  ///< It is 1 if the format has no tensor scale.
};

/// Rows that lie one stride apart, each from the start of a block. Tensor scales are left to the
/// caller.
struct StoredMatrix {
  const std::uint8_t* data;
  int64_t data_stride;
  const std::uint8_t* scale;
  int64_t scale_stride;
  int64_t rows;
  int64_t length;
};

class StoredRows {
 public:
  /// Copies the data or the scales only if their last axis has gaps.
  StoredRows(cpu::Call& call, const MXTensor& tensor);

  MXFormat format() const { return format_; }

  /// `col` must be the start of a block.
  StoredRow at(int64_t row, int64_t col) const;

  /// `rows` must belong to one matrix, and `cols` must begin at the start of a block.
  StoredMatrix part(Range rows, Range cols) const;

 private:
  MXFormat format_;
  Rows data_;
  Rows scale_;
  std::optional<Rows> tensor_scale_;
};

}  // namespace tilewright::mx::on_cpu
