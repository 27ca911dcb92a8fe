// Launches the kernels that copy and read tensors on a GPU.
#include "cuda/call.h"

#include "cuda/movers.h"

namespace tilewright::cuda {

void Call::copy(const TensorView& from_view, const MutableTensorView& to_view) const {
  // Neighbouring threads write neighbouring addresses, in the widest units that both sides allow.
  const Dims order = axes_by_stride(to_view.strides);
  const TensorView from = permuted(from_view, order);
  const TensorView to = permuted(to_view, order);
  int axes = to.rank();
  while (axes > 0 && has_dense_tail(from, to.rank() - axes + 1) &&
         has_dense_tail(to, to.rank() - axes + 1)) {
    --axes;
  }
  const int64_t row_bytes = product(slice(to.shape, axes, to.rank())) * size_of(to.dtype);

  CopyArgs args{.from = Rows(from, axes), .to = Rows(to, axes)};
  int unit = vector_bytes;
  while (row_bytes % unit != 0 || !args.from.is_aligned(unit) || !args.to.is_aligned(unit)) {
    unit /= 2;
  }
  args.row_units = row_bytes / unit;
  args.units = byte_count(to) / unit;
  launch(per_thread("copy", args.units), copy_kernel(unit), args);
}

void plain_read(const Call& call, const TensorView& view, uint32_t* parity) {
  const ReadArgs args{view.data, byte_count(view) / vector_bytes, parity};
  call.launch(per_thread("read", ceil_div(args.vectors, ReadArgs::items)), read_kernel(), args);
}

}  // namespace tilewright::cuda
