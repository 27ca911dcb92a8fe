// The CPU kernel of scatter_mean_div, which multiplies each row by the reciprocal of its count.
#include "ops/scatter/cpu/div_kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;

constexpr int64_t batch_elements = 2048;

/// Writes 1 / count for each row, or 1 where the count is zero. It writes whole vectors, so
/// `factors` needs room for one vector more.
void find_factors(const DivOperands& operands, Range rows, float* factors) {
  const auto convert = [&]<class Count>() {
    const Count* counts = static_cast<const Count*>(operands.count) + rows.begin;
    for (int64_t i = 0; i < rows.size(); ++i) {
      factors[i] = static_cast<float>(load_vector<Count>(counts + i));
    }
  };
  if (operands.count_dtype == DType::float32) {
    convert.operator()<float>();
  } else {
    with_integer_type(operands.count_dtype, convert);
  }
  store_vector(factors + rows.size(), F32{});
  for (int64_t i = 0; i < rows.size(); i += lanes) {
    const auto counts = load_vector<F32>(factors + i);
    store_vector(factors + i, 1.0F / (counts == 0 ? splat(1) : counts));
  }
}

template <class T>
[[gnu::flatten]] void scale_rows(const DivOperands& operands, Tile tile, const float* factors) {
  auto src_rows = operands.src.from<T>(tile.rows.begin);
  auto out_rows = operands.out.from<T>(tile.rows.begin);
  const ReadAhead ahead(operands.cols * bytes_of<T>, operands.src.offsets().stride());
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    const T* src = src_rows.next() + tile.cols.begin;
    const Pack factor = splat_pack(factors[row]);
    write_row<Order::any>(out_rows.next() + tile.cols.begin, tile.cols.size(), operands.streaming,
                          [&](int64_t at, auto count) {
                            ahead.pack(src + at);
                            return load<Order::any>(src + at, count) * factor;
                          });
  }
}

/// Scales consecutive short rows as a single long row, with a factor for each element. Taken one by
/// one, each row would end in a slow partial vector.
template <class T>
[[gnu::flatten]] void scale_as_one_row(const DivOperands& operands, Range rows,
                                       const float* factors) {
  const int64_t cols = operands.cols;
  alignas(cache_line) float spread[batch_elements + lanes];
  for (int64_t row = 0; cols > 1 && row < rows.size(); ++row) {
    for (int64_t col = 0; col < cols; col += lanes) {  // The next row overwrites the excess.
      store_vector(spread + (row * cols) + col, splat(factors[row]));
    }
  }
  const float* per_element = cols > 1 ? spread : factors;
  const T* src = operands.src.at<T>(rows.begin);
  const ReadAhead ahead;
  write_row<Order::natural>(operands.out.at<T>(rows.begin), rows.size() * cols, operands.streaming,
                            [&](int64_t at, auto count) {
                              ahead.pack(src + at);
                              return load<Order::natural>(src + at, count) *
                                     load<Order::natural>(per_element + at, count);
                            });
}

template <class T>
void divide(const DivOperands& operands, Tile tile) {
  const int64_t cols = tile.cols.size();
  const bool as_one_row =
      operands.dense && cols == operands.cols && cols % pack_size != 0 && cols < 512;
  const int64_t batch_rows = as_one_row ? batch_elements / cols : 256;
  alignas(cache_line) float factors[batch_elements + lanes];
  for (int64_t first = tile.rows.begin; first < tile.rows.end; first += batch_rows) {
    const Range rows{first, min(first + batch_rows, tile.rows.end)};
    find_factors(operands, rows, factors);
    if (as_one_row) {
      scale_as_one_row<T>(operands, rows, factors);
    } else {
      scale_rows<T>(operands, {rows, tile.cols}, factors);
    }
  }
}

constexpr DivKernels div_kernels{.divide = TILEWRIGHT_BY_FLOAT_TYPE(divide)};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::div_kernels);
