#include "ops/mx/matmul/cpu/float_rows.h"

#include "ops/mx/convert/cpu/stored_rows.h"

namespace tilewright::mx {

RowReader::RowReader(cpu::Call& call, const Activations& a, const int64_t* order)
    : widen_(call.kernels<MatmulKernels>().widen),
      dequantize_(call.kernels<DequantizeKernels>().dequantize),
      order_(order) {
  if (const auto* plain = std::get_if<TensorView>(&a)) {
    dtype_ = plain->dtype;
    plain_ = Rows(call.input(*plain, 1), plain->rank() - 1);
  } else {
    packed_ = packed_rows(call, std::get<MXTensor>(a));
  }
}

void RowReader::read(int64_t row, Range cols, float* out) const {
  const int64_t source = order_ != nullptr ? order_[first_ + row] : first_ + row;
  if (packed_) {
    dequantize_({DType::float32, out, cols.size()}, packed_->at(source, cols.begin));
  } else {
    widen_({dtype_, plain_.at<std::byte>(source) + (cols.begin * size_of(dtype_)), cols.size()},
           out);
  }
}

void read_strided(const cpu::Call& call, const TensorView& view, int64_t row, Range cols,
                  float* out) {
  constexpr int64_t piece = 64;
  with_float_type(view.dtype, [&]<class T>() {
    const int64_t step = view.strides[1] * bytes_of<T>;
    const int64_t first = (row * view.strides[0] * bytes_of<T>)+(cols.begin * step);
    for (int64_t done = 0; done < cols.size(); done += piece) {
      const int64_t count = std::min(piece, cols.size() - done);
      T dense[piece];
      for (int64_t i = 0; i < count; ++i) {
        dense[i] = read<T>(advanced(view.data, first + ((done + i) * step)));
      }
      call.kernels<MatmulKernels>().widen({view.dtype, dense, count}, out + done);
    }
  });
}

}  // namespace tilewright::mx
