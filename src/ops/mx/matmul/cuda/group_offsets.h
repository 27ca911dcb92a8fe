// A grouped product's offsets on a GPU, and the launch that turns them into bands.
#pragma once

#include "ops/mx/matmul/cuda/kernel_operands.h"
#include "ops/mx/matmul/cuda/read_offsets.h"

namespace tilewright::mx::on_cuda {

class Offsets {
 public:
  Offsets(cuda::Call& call, const TensorView& view, int64_t rows)
      : values(integers_of(call, view)),
        call_(call),
        finding_{call.op(), "offsets", view.shape, {0, rows + 1}, 0, 0} {}

  int64_t groups() const { return finding_.shape[0] - 1; }

  /// Only the first round reports a bad offset. Otherwise the host could throw the same error
  /// twice.
  void list_bands(Range rows, const BandList& list) const {
    call_.launch({"read_offsets", 1, list_threads}, offsets_kernel(),
                 {values, static_cast<int>(groups()), rows, list, finding_,
                  rows.begin == 0 ? call_.report : nullptr});
  }

  Integers values;

 private:
  const cuda::Call& call_;
  cuda::IndexReport::Finding finding_;
};

}  // namespace tilewright::mx::on_cuda
