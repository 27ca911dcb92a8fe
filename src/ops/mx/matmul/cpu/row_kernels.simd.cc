// Widens, finishes and transposes the rows of a product on vectors.
#include "ops/mx/matmul/cpu/row_kernels.h"

#include "cpu/simd/transpose.h"

namespace tilewright::mx::on_cpu {
namespace {

using namespace simd;

template <class T>
[[gnu::flatten]] void widen_row(const PlainRow& in, float* out) {
  for_each_pack({0, in.length}, [&](int64_t at, auto count) {
    store<Order::natural>(
        out + at, load<Order::natural>(static_cast<const T*>(in.values) + at, count), count);
  });
}

template <class T>
[[gnu::flatten]] void finish_row(const FloatRow& out, RowSums row) {
  write_row<Order::natural>(static_cast<T*>(out.values), out.length, out.streaming,
                            [&](int64_t at, auto count) {
                              Pack values = load<Order::natural>(row.sums + at, count);
                              if (row.factors != nullptr)
                                values = values * load<Order::natural>(row.factors + at, count);
                              if (row.bias != nullptr)
                                values = values + load<Order::natural>(row.bias + at, count);
                              return values;
                            });
}

[[gnu::flatten]] void transpose(const Transposition& job) {
  const auto [source, from_stride, rows, cols, target, to_stride] = job;
  const auto* from = static_cast<const std::uint32_t*>(source);
  auto* to = static_cast<std::uint32_t*>(target);
  const int64_t whole_rows = round_down(rows, lanes);
  const int64_t whole_cols = round_down(cols, lanes);
  for (int64_t col = 0; col < whole_cols; col += lanes) {
    for (int64_t row = 0; row < whole_rows; row += lanes) {
      U32 square[lanes];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < lanes; ++i)
        square[i] = load_vector<U32>(from + ((row + i) * from_stride) + col);
      transpose_square(square);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < lanes; ++i) store_vector(to + ((col + i) * to_stride) + row, square[i]);
    }
  }
  for (int64_t col = whole_rows < rows ? 0 : whole_cols; col < cols; ++col) {
    for (int64_t row = col < whole_cols ? whole_rows : 0; row < rows; ++row) {
      store_vector(to + (col * to_stride) + row,
                   load_vector<std::uint32_t>(from + (row * from_stride) + col));
    }
  }
}

constexpr RowKernels row_kernels{
    .widen = TILEWRIGHT_BY_FLOAT_TYPE(widen_row),
    .finish = TILEWRIGHT_BY_FLOAT_TYPE(finish_row),
    .transpose = transpose,
};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::row_kernels);
