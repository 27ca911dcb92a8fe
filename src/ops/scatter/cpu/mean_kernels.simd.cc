#include "ops/scatter/cpu/mean_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/scatter/plan.h"

namespace tilewright::scatter {
namespace {

using namespace simd;

constexpr int64_t step_capacity = MeanPlan::max_step_elements + spare_doubles;
static_assert(spare_doubles >= pack_size);

// ---- Segments

template <class T>
TILEWRIGHT_INLINE const T* row_at(const SortedRows& src, int64_t position) {
  const int64_t row = src.rows != nullptr ? src.rows[position] : position;
  return static_cast<const T*>(src.first) + (row * src.stride);
}

/// The row to fetch while the one at `position` is added.
TILEWRIGHT_INLINE int64_t position_ahead(const SortedRows& src, int64_t position) {
  if (src.rows != nullptr) return min(position + 16, src.length - 1);
  // Rows in order are one stream, which cannot keep memory busy. Fetch the next window as four.
  constexpr int64_t window = 256;
  const int64_t offset = position % window;
  return min(position - offset + window + (offset % 4 * (window / 4)) + (offset / 4),
             src.length - 1);
}

template <int group, class T>
TILEWRIGHT_INLINE void add_rows(const SortedRows& src, int64_t position, double* sums) {
  const T* rows[group];
  const T* ahead[group];
  TILEWRIGHT_UNROLL
  for (int i = 0; i < group; ++i) {
    rows[i] = row_at<T>(src, position + i);
    ahead[i] = row_at<T>(src, position_ahead(src, position + i));
    prefetch(ahead[i] + src.width - 1);  // a row that starts inside a line ends in one more
  }
  for_each_pack({0, src.width}, [&](int64_t at, auto count) {
    WidePack sum = load_wide(sums + at);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < group; ++i) {
      prefetch_pack(ahead[i] + at, 0);
      sum = sum + widen(load<Order::natural>(rows[i] + at, count));
    }
    store_wide(sums + at, sum);
  });
}

template <class T>
[[gnu::flatten]] void sum_rows(const SortedRows& rows, Range positions, double* sums) {
  const SortedRows src = rows;  // a copy that the stores cannot alias
  for (int64_t at = 0; at < src.width; at += pack_size) store_wide(sums + at, {});
  int64_t position = positions.begin;
  for (; position + 4 <= positions.end; position += 4) add_rows<4, T>(src, position, sums);
  for (; position < positions.end; ++position) add_rows<1, T>(src, position, sums);
}

TILEWRIGHT_INLINE double reciprocal(int64_t count) {
  return 1.0 / static_cast<double>(max<int64_t>(count, 1));
}

template <class T, class Factors>
TILEWRIGHT_INLINE void store_means(const Means& means, const double* sums, Factors factors) {
  T* out = static_cast<T*>(means.out);
  for_each_pack({0, means.length}, [&](int64_t at, auto count) {
    WidePack sum = load_wide(sums + at);
    if (means.include_out) sum = sum + widen(load<Order::natural>(out + at, count));
    store<Order::natural>(out + at, narrow(sum * factors(at)), count);
  });
}

template <class T>
[[gnu::flatten]] void store_segment(const Means& means, const double* sums, int64_t count) {
  const F64 factor = F64{} + reciprocal(count);
  store_means<T>(means, sums, [&](int64_t) { return WidePack{{factor, factor, factor, factor}}; });
}

// ---- Tables

template <int count>
TILEWRIGHT_INLINE void add_doubles(double* sums, const double* values) {
  if constexpr (count > lanes / 2) {
    add_doubles<count / 2>(sums, values);
    add_doubles<count / 2>(sums + (count / 2), values + (count / 2));
  } else if constexpr (count == 1) {
    *sums += *values;
  } else {
    using Doubles = Vector<double, count>;
    store_vector(sums, load_vector<Doubles>(sums) + load_vector<Doubles>(values));
  }
}

/// `width` is below 16, and a constant for the commonest.
template <class Index, class Width>
void add_converted(const Index* index, const double* values, int64_t rows, Width width,
                   Table table) {
  for (int64_t row = 0; row < rows; ++row, values += width) {
    const int64_t segment = load_vector<Index>(index + row);
    double* sums = table.sums + (segment * width);
    ++table.counts[segment];
    if ((width & 8) != 0) add_doubles<8>(sums, values);
    if ((width & 4) != 0) add_doubles<4>(sums + (width & 8), values + (width & 8));
    if ((width & 2) != 0) add_doubles<2>(sums + (width & 12), values + (width & 12));
    if ((width & 1) != 0) add_doubles<1>(sums + (width & 14), values + (width & 14));
  }
}

void add_converted(const DenseRows& src, const double* values, Table table) {
  static_assert(MeanPlan::max_table_width < 16);
  with_index_type(src.index_dtype, [&]<class Index>() {
    const auto add = [&](auto width) {
      add_converted(static_cast<const Index*>(src.index), values, src.rows, width, table);
    };
    switch (src.width) {
      case 1: return add(std::integral_constant<int64_t, 1>{});
      case 2: return add(std::integral_constant<int64_t, 2>{});
      case 3: return add(std::integral_constant<int64_t, 3>{});
      case 4: return add(std::integral_constant<int64_t, 4>{});
      default: return add(src.width);
    }
  });
}

template <class T>
void add_to_table(const DenseRows& src, Table table) {
  alignas(cache_line) double converted[step_capacity];
  const T* values = static_cast<const T*>(src.values);
  for_each_pack({0, src.rows * src.width}, [&](int64_t at, auto count) {
    prefetch_pack(values + at, MeanPlan::max_step_elements * bytes_of<T>);
    store_wide(converted + at, widen(load<Order::natural>(values + at, count)));
  });
  add_converted(src, converted, table);
}

template <class T>
void store_table(const Means& means, int64_t width, Table table, int64_t parts, int64_t stride) {
  alignas(cache_line) double sums[step_capacity];
  alignas(cache_line) double factors[step_capacity];
  for (int64_t at = 0; at < means.length; ++at) sums[at] = table.sums[at];
  for (int64_t part = 1; part < parts; ++part) {
    const double* more = table.sums + (part * stride * width);
    for (int64_t at = 0; at < means.length; ++at) sums[at] += more[at];
  }
  for (int64_t segment = 0, at = 0; at < means.length; ++segment, at += width) {
    int64_t count = 0;
    for (int64_t part = 0; part < parts; ++part) count += table.counts[(part * stride) + segment];
    const F64 factor = F64{} + reciprocal(count);
    for (int64_t col = 0; col < width; col += lanes / 2) store_vector(factors + at + col, factor);
  }
  store_wide(sums + means.length, {});
  store_wide(factors + means.length, {});
  store_means<T>(means, sums, [&](int64_t at) { return load_wide(factors + at); });
}

constexpr MeanKernels mean_kernels{
    .sum_rows = TILEWRIGHT_BY_FLOAT_TYPE(sum_rows),
    .add_to_table = TILEWRIGHT_BY_FLOAT_TYPE(add_to_table),
    .store_segment = TILEWRIGHT_BY_FLOAT_TYPE(store_segment),
    .store_table = TILEWRIGHT_BY_FLOAT_TYPE(store_table),
};

}  // namespace
}  // namespace tilewright::scatter

TILEWRIGHT_EXPORT_KERNELS(scatter::mean_kernels);
