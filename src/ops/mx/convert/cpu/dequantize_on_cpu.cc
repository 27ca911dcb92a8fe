// Carries out mx_dequantize on the CPU.
#include "cpu/call.h"
#include "ops/mx/convert/convert_plan.h"
#include "ops/mx/convert/cpu/dequantize_kernels.h"

namespace tilewright::mx {

using namespace on_cpu;

void run_dequantize(cpu::Call& call, const MXTensor& t, const MutableTensorView& out_view) {
  const int last = out_view.rank() - 1;
  const int64_t k = out_view.shape[last];
  const DType dtype = out_view.dtype;
  const StoredRows in(call, t);
  const MutableTensorView out = call.output(out_view, 1);
  const MutableRows out_rows(out, last);
  const bool streaming = call.should_stream(out, cpu::Stores::row_by_row);
  const RowPlan plan = make_conversion_plan(dequantize_name, element_count(out_view) / k, k, dtype,
                                            call.hardware(byte_count(out_view)));
  const DequantizeKernels& kernels = call.kernels<DequantizeKernels>();
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) {
    const int64_t skip = tile.cols.begin * size_of(dtype);
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      kernels.dequantize({dtype, out_rows.at<std::byte>(row) + skip, tile.cols.size(), streaming},
                         in.at(row, tile.cols.begin));
    }
  });
}

}  // namespace tilewright::mx
