// Carries out non_finite_check on a GPU.
#include "cuda/call.h"
#include "ops/finite/cuda/scan_cuda_kernels.h"
#include "ops/finite/cuda/scan_cuda_plan.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright::finite {

using namespace on_cuda;

namespace {

struct DenseTensors {
  std::vector<const void*> data;
  std::vector<DType> dtypes;
  std::vector<int64_t> bytes;

  void add(const TensorView& view) {
    data.push_back(view.data);
    dtypes.push_back(view.dtype);
    bytes.push_back(byte_count(view));
  }
};

template <int capacity>
void scan_batch(const cuda::Call& call, const DenseTensors& tensors, const CudaPlan::Batch& batch,
                float* flag) {
  Table<capacity> table{{}, static_cast<int>(batch.tensors.size()), flag};
  std::uint32_t chunks = 0;
  for (int slot = 0; slot < table.count; ++slot) {
    const auto i = static_cast<std::size_t>(batch.tensors.begin + slot);
    table.entries[slot] = {static_cast<const char*>(tensors.data[i]), chunks,
                           static_cast<std::uint16_t>(((tensors.bytes[i] - 1) % chunk_bytes) + 1),
                           tensors.dtypes[i]};
    chunks += static_cast<std::uint32_t>(ceil_div(tensors.bytes[i], chunk_bytes));
  }
  table.entries[table.count].first_chunk = chunks;
  call.launch(batch.launch, list_kernel<capacity>(), table);
}

}  // namespace

void run(cuda::Call& call, const ScanList& list, Progress /*done*/,
         const MutableTensorView& out_view) {
  const MutableTensorView out = call.output(out_view, 0);
  auto* flag = static_cast<float*>(out.data);
  call.zero(flag, sizeof(float));

  DenseTensors dense;
  for (const ScanList::Entry& entry : list.entries()) {
    if (entry.bytes == 0) continue;
    const TensorView view = list.view_of(entry);
    if (!entry.has_gaps() && is_addressable(view)) {
      dense.add(view);
    } else {
      const int64_t count = element_count(view);
      call.launch(cuda::per_thread("strided", ceil_div(count, StridedArgs::items), scan_threads),
                  strided_kernel(), {{view, view.rank()}, count, view.dtype, flag});
    }
  }
  for (const CudaPlan::Batch& batch : make_cuda_plan(dense.bytes).batches) {
    const bool small = batch.tensors.size() <= small_table;
    (small ? scan_batch<small_table> : scan_batch<large_table>)(call, dense, batch, flag);
  }
}

}  // namespace tilewright::finite
