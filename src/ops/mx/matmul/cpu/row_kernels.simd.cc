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

/// Transposes a part of at most one square in registers.
TILEWRIGHT_INLINE void transpose_vectors(const std::uint32_t* from, int64_t from_stride,
                                         int64_t rows, int64_t cols, std::uint32_t* to,
                                         int64_t to_stride) {
  constexpr int64_t size = bytes_of<std::uint32_t>;
  U32 square[lanes];
  TILEWRIGHT_UNROLL
  for (int i = 0; i < lanes; ++i)
    square[i] = i < rows ? as<U32>(load_bytes(from + (i * from_stride), cols * size)) : U32{};
  transpose_square(square);
  TILEWRIGHT_UNROLL
  for (int i = 0; i < lanes; ++i) {
    if (i < cols) store_bytes(to + (i * to_stride), as<U8>(square[i]), rows * size);
  }
}

[[gnu::flatten]] void transpose(const Transposition& job) {
  // With this many values or fewer, a part of a square is moved faster one value at a time.
  constexpr int64_t few_values = 64;
  const auto [source, from_stride, all_rows, all_cols, target, to_stride] = job;
  for (int64_t col = 0; col < all_cols; col += lanes) {
    const int64_t cols = min(all_cols - col, lanes);
    for (int64_t row = 0; row < all_rows; row += lanes) {
      const int64_t rows = min(all_rows - row, lanes);
      const auto* from = static_cast<const std::uint32_t*>(source) + (row * from_stride) + col;
      auto* to = static_cast<std::uint32_t*>(target) + (col * to_stride) + row;
      if (rows == lanes && cols == lanes) {
        transpose_vectors(from, from_stride, lanes, lanes, to, to_stride);
      } else if (lanes * lanes > few_values && rows * cols > few_values) {
        transpose_vectors(from, from_stride, rows, cols, to, to_stride);
      } else {
        for (int64_t c = 0; c < cols; ++c) {
          for (int64_t r = 0; r < rows; ++r)
            store_vector(to + (c * to_stride) + r,
                         load_vector<std::uint32_t>(from + (r * from_stride) + c));
        }
      }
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
