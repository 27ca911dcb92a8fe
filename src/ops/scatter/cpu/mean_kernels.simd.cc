// The CPU kernels for sums and means, by segments and by tables (see MeanPlan).
#include "ops/scatter/cpu/mean_kernels.h"

#include "cpu/simd/simd.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;

constexpr int64_t tile_capacity = MeanPlan::max_tile_elements + spare_doubles;
static_assert(spare_doubles >= pack_size);

constexpr int64_t rows_ahead = 16;

// ---- Segments

/// Adds `group` rows in float32, and adds their sum to the float64 `sums`.
template <int group, bool gathered, class T>
TILEWRIGHT_INLINE void add_rows(const SortedRows& src, int64_t position, ReadAhead ahead,
                                double* sums) {
  const T* first = static_cast<const T*>(src.first);
  const T* rows[group];
  TILEWRIGHT_UNROLL
  for (int i = 0; i < group; ++i) {
    rows[i] = first + ((gathered ? src.rows[position + i] : position + i) * src.stride);
    if constexpr (gathered) {
      const int64_t later = src.rows[min(position + i + rows_ahead, src.length - 1)];
      prefetch_row(first, later * src.stride * bytes_of<T>, src.width * bytes_of<T>);
    } else {
      ahead.lines(rows[i], src.width * bytes_of<T>);
    }
  }
  for_each_pack({0, src.width}, [&](int64_t at, auto count) {
    Pack sum = load<Order::natural>(rows[0] + at, count);
    TILEWRIGHT_UNROLL
    for (int i = 1; i < group; ++i) sum = sum + load<Order::natural>(rows[i] + at, count);
    store_wide(sums + at, load_wide(sums + at) + widen(sum));
  });
}

template <bool gathered, class T>
TILEWRIGHT_INLINE void add_range(SortedRows src, Range positions, double* sums) {
  const ReadAhead ahead(src.width * bytes_of<T>, src.stride * bytes_of<T>);
  int64_t at = positions.begin;
  for (; at + 4 <= positions.end; at += 4) add_rows<4, gathered, T>(src, at, ahead, sums);
  for (; at < positions.end; ++at) add_rows<1, gathered, T>(src, at, ahead, sums);
}

/// Whether all the sums are finite. It reads whole packs, so the lanes past `width` must be finite.
TILEWRIGHT_INLINE bool are_finite(const double* sums, int64_t width) {
  U64 nan_bits{};  // A finite value times zero sets no bit but the sign.
  for (int64_t at = 0; at < width; at += pack_size) {
    const WidePack pack = load_wide(sums + at);
    nan_bits |= as<U64>(((pack.parts[0] + pack.parts[1]) + (pack.parts[2] + pack.parts[3])) * 0);
  }
  return across_lanes(as<U32>(nan_bits << 1), [](U32 a, U32 b) { return a | b; })[0] == 0;
}

/// Recomputes in float64 the sums that are not finite. The other sums must keep their bits, because
/// which columns share a unit depends on the number of threads.
template <class T>
[[gnu::noinline]] void repair_sums(const SortedRows& src, Range positions, double* sums) {
  alignas(cache_line) double wide[tile_capacity];
  for (int64_t at = 0; at < src.width; at += pack_size) store_wide(wide + at, {});
  const ReadAhead ahead(src.width * bytes_of<T>, src.stride * bytes_of<T>);
  for (int64_t at = positions.begin; at < positions.end; ++at) {
    src.rows != nullptr ? add_rows<1, true, T>(src, at, ahead, wide)
                        : add_rows<1, false, T>(src, at, ahead, wide);
  }
  for (int64_t col = 0; col < src.width; ++col) {
    if (!__builtin_isfinite(sums[col])) sums[col] = wide[col];
  }
}

template <class T>
[[gnu::flatten]] void sum_rows(const SortedRows& src, Range positions, double* sums) {
  for (int64_t at = 0; at < src.width; at += pack_size) store_wide(sums + at, {});
  src.rows != nullptr ? add_range<true, T>(src, positions, sums)
                      : add_range<false, T>(src, positions, sums);
  // No repair is needed for float16, whose sums cannot overflow a float32, or for fewer than four
  // rows, which were added in float64 already.
  if (std::is_same_v<T, Half> || positions.size() < 4) return;
  if (!are_finite(sums, src.width)) repair_sums<T>(src, positions, sums);
}

TILEWRIGHT_INLINE double factor_for(const Means& means, int64_t count) {
  return means.divide ? 1.0 / static_cast<double>(max<int64_t>(count, 1)) : 1;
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
  const F64 factor = F64{} + factor_for(means, count);
  store_means<T>(means, sums, [&](int64_t) { return WidePack{{factor, factor, factor, factor}}; });
}

// ---- Tables

/// Moves one segment's float32 sums into its float64 sums.
template <class Width>
TILEWRIGHT_INLINE void spill(Table row, Width width) {
  const bool first = *row.counts == MeanPlan::spill_rows;
  for (int64_t col = 0; first && col < width; ++col) row.earlier[col] = 0;
  for (int64_t col = 0; col < width; ++col)
    row.earlier[col] += std::exchange(row.recent[col], 0.0F);
}

/// Calls `add(sums, row)` for each row, with the sums of the row's segment, and counts the row.
/// `width` is the table's width, which may be a compile-time constant.
template <class Width, class Add>
TILEWRIGHT_INLINE void add_indexed(const IndexedRows& src, Table table, Width width, Add add) {
  with_index_type(src.index_dtype, [&]<class Index>() {
    const auto* index = static_cast<const Index*>(src.index);
    for (int64_t row = 0, rows = src.rows; row < rows; ++row) {
      const int64_t segment = load_vector<Index>(index + row);
      if (width > MeanPlan::max_narrow_width) {
        const int64_t ahead = load_vector<Index>(index + min(row + 8, src.indices_left - 1));
        prefetch_row<Cache::l1>(table.recent, ahead * width * bytes_of<float>,
                                width * bytes_of<float>);
      }
      add(table.recent + (segment * width), row);
      if ((++table.counts[segment] & (MeanPlan::spill_rows - 1)) == 0)
        spill(table.from(segment), width);
    }
  });
}

template <int count>
TILEWRIGHT_INLINE void add_floats(float* sums, const float* values) {
  if constexpr (count > lanes) {
    add_floats<count / 2>(sums, values);
    add_floats<count / 2>(sums + (count / 2), values + (count / 2));
  } else {
    using Floats = std::conditional_t<count == 1, float, Vector<float, count>>;
    store_vector(sums, load_vector<Floats>(sums) + load_vector<Floats>(values));
  }
}

[[gnu::flatten, gnu::noinline]] void add_narrow_rows(const IndexedRows& src, const float* values,
                                                     Table table) {
  static_assert(MeanPlan::max_narrow_width < 16);
  const auto add_rows = [&](auto width) {
    add_indexed(src, table, width, [&](float* sums, int64_t row) {
      const float* from = values + (row * width);
      if ((width & 8) != 0) add_floats<8>(sums, from);
      if ((width & 4) != 0) add_floats<4>(sums + (width & 8), from + (width & 8));
      if ((width & 2) != 0) add_floats<2>(sums + (width & 12), from + (width & 12));
      if ((width & 1) != 0) add_floats<1>(sums + (width & 14), from + (width & 14));
    });
  };
  switch (table.width) {
    case 1: return add_rows(std::integral_constant<int64_t, 1>{});
    case 2: return add_rows(std::integral_constant<int64_t, 2>{});
    case 3: return add_rows(std::integral_constant<int64_t, 3>{});
    case 4: return add_rows(std::integral_constant<int64_t, 4>{});
    default: return add_rows(table.width);
  }
}

template <class T>
[[gnu::flatten]] void add_to_table(const IndexedRows& rows, Table table) {
  const IndexedRows src = rows;
  const T* first = static_cast<const T*>(src.first);
  const ReadAhead ahead(table.width * bytes_of<T>, src.stride * bytes_of<T>);
  if (table.width <= MeanPlan::max_narrow_width && src.stride == table.width) {
    alignas(cache_line) float converted[tile_capacity];
    for_each_pack({0, src.rows * table.width}, [&](int64_t at, auto count) {
      ahead.pack(first + at);
      store<Order::natural>(converted + at, load<Order::natural>(first + at, count));
    });
    return add_narrow_rows(src, converted, table);
  }
  add_indexed(src, table, table.width, [&](float* sums, int64_t row) {
    const T* values = first + (row * src.stride);
    for_each_pack({0, table.width}, [&](int64_t at, auto count) {
      ahead.pack(values + at);
      const Pack sum =
          load<Order::natural>(sums + at, count) + load<Order::natural>(values + at, count);
      store<Order::natural>(sums + at, sum, count);
    });
  });
}

template <class T>
[[gnu::flatten]] void repair_table(const IndexedRows& src, Table table, int64_t segments) {
  // A NaN in `recent` marks each sum that is being recomputed in `earlier`.
  for (int64_t segment = 0; segment < segments; ++segment) {
    const Table row = table.from(segment);
    for (int64_t col = 0; col < table.width; ++col) {
      if (*row.counts < MeanPlan::spill_rows) row.earlier[col] = 0;
      if (__builtin_isfinite(row.earlier[col] + row.recent[col])) continue;
      row.earlier[col] = 0;
      row.recent[col] = __builtin_nanf("");
    }
    *row.counts |= Table::repaired;
  }
  with_index_type(src.index_dtype, [&]<class Index>() {
    for (int64_t i = 0; i < src.rows; ++i) {
      const Table row = table.from(load_vector<Index>(static_cast<const Index*>(src.index) + i));
      const T* stored = static_cast<const T*>(src.first) + (i * src.stride);
      for_each_pack({0, table.width}, [&](int64_t at, auto count) {
        float values[pack_size];
        store<Order::natural>(values, load<Order::natural>(stored + at, count));
        for (int64_t lane = 0; lane < count_of(count); ++lane) {
          if (__builtin_isnan(row.recent[at + lane])) row.earlier[at + lane] += values[lane];
        }
      });
    }
  });
  for (int64_t at = 0; at < segments * table.width; ++at) {
    if (__builtin_isnan(table.recent[at])) table.recent[at] = 0;
  }
}

template <class T>
[[gnu::flatten]] void store_table(const Means& means, Table first, int64_t parts, int64_t stride) {
  const int64_t width = first.width;
  alignas(cache_line) double sums[tile_capacity];
  for_each_pack({0, means.length}, [&](int64_t at, auto count) {
    WidePack sum{};
    for (int64_t part = 0; part < parts; ++part) {
      sum = sum + widen(load<Order::natural>(first.from(part * stride).recent + at, count));
    }
    store_wide(sums + at, sum);
  });

  alignas(cache_line) double factors[tile_capacity];
  for (int64_t segment = 0, at = 0; at < means.length; ++segment, at += width) {
    int64_t count = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const Table row = first.from((part * stride) + segment);
      count += *row.counts & ~Table::repaired;
      if (*row.counts < MeanPlan::spill_rows) continue;
      for (int64_t col = 0; col < width; ++col) sums[at + col] += row.earlier[col];
    }
    const F64 factor = F64{} + factor_for(means, count);
    for (int64_t col = 0; col < width; col += lanes / 2) store_vector(factors + at + col, factor);
  }
  store_wide(factors + means.length, {});
  store_means<T>(means, sums, [&](int64_t at) { return load_wide(factors + at); });
}

constexpr MeanKernels mean_kernels{
    .sum_rows = TILEWRIGHT_BY_FLOAT_TYPE(sum_rows),
    .store_segment = TILEWRIGHT_BY_FLOAT_TYPE(store_segment),
    .repair_table = TILEWRIGHT_BY_FLOAT_TYPE(repair_table),
    .add_to_table = TILEWRIGHT_BY_FLOAT_TYPE(add_to_table),
    .store_table = TILEWRIGHT_BY_FLOAT_TYPE(store_table),
};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::mean_kernels);
