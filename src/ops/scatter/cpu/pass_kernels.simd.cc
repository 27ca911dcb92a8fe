// The CPU kernels of the general passes: a *fold* reduces a formula's terms over each segment, a
// *map* writes the terms, and a *spread* copies each segment's slice to its rows.
#include "ops/scatter/cpu/pass_kernels.h"

#include "cpu/simd/exponential.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;

/// A tile has one spare vector, so that whole vectors may run past the last value. Those lanes
/// never reach the output.
template <class Real>
struct alignas(cache_line) Tile {
  Real values[pass_tile + lanes];
};

// ---- Tiles

/// A loop over rows this narrow is so short that the processor reads far ahead by itself, and
/// prefetching within a tile only slows it.
constexpr int64_t narrow_bytes = 16;

/// Calls `body(copy)`, where `copy(to, from)` moves `bytes` bytes. Narrow rows are common, so they
/// get copies of constant size.
template <class Body>
TILEWRIGHT_INLINE void with_row_copy(int64_t bytes, Body body) {
  switch (bytes) {
    case 2:
      return body([](std::byte* to, const std::byte* from) { __builtin_memcpy(to, from, 2); });
    case 4:
      return body([](std::byte* to, const std::byte* from) { __builtin_memcpy(to, from, 4); });
    case 8:
      return body([](std::byte* to, const std::byte* from) { __builtin_memcpy(to, from, 8); });
    case 16:
      return body([](std::byte* to, const std::byte* from) { __builtin_memcpy(to, from, 16); });
    default:
      return body([bytes](std::byte* to, const std::byte* from) {
        int64_t at = 0;
        for (; at + vector_bytes <= bytes; at += vector_bytes)
          store_vector(to + at, load_vector<U8>(from + at));
        if (at < bytes) store_first(to + at, load_first(from + at, bytes - at), bytes - at);
      });
  }
}

/// The slices that make up a tile: those in `list` or, if it is null, `first`, `first + step` and
/// so on.
struct Slices {
  int64_t count;
  int64_t first = 0;
  int64_t step = 1;
  const int64_t* list = nullptr;
  int64_t listed = 0;  ///< The readable entries of `list`, which bounds prefetching.
};

[[gnu::noinline]] void gather(const Columns& source, Slices slices, int64_t width, std::byte* to) {
  const Columns from = source;
  if (slices.list == nullptr && slices.step == 1 && from.stride == width * from.size) {
    width *= slices.count;  // Slices without gaps are one long slice.
    slices.count = 1;
  }
  const int64_t bytes = width * from.size;
  with_row_copy(bytes, [&](auto copy) {
    if (slices.list != nullptr && slices.listed == slices.count && bytes <= narrow_bytes) {
      for (int64_t i = 0; i < slices.count; ++i)
        copy(to + (i * bytes), from.first + (slices.list[i] * from.stride));
      return;
    }
    for (int64_t i = 0; i < slices.count; ++i) {
      int64_t slice = slices.first + (i * slices.step);
      if (slices.list != nullptr) {
        slice = slices.list[i];
        prefetch_row(from.first, slices.list[min(i + 12, slices.listed - 1)] * from.stride, bytes);
      }
      copy(to + (i * bytes), from.first + (slice * from.stride));
    }
  });
}

/// Calls `body` with a value of the C++ type of `dtype`, which must be narrower than `Real`.
template <class Real, class Body>
TILEWRIGHT_INLINE void with_narrow_type(DType dtype, Body body) {
  if constexpr (std::is_same_v<Real, float>) {
    dtype == DType::float16 ? body(Half{}) : body(BFloat16{});
  } else if constexpr (std::is_integral_v<Real>) {
    with_integer_type(dtype, [&]<class T>() { body(T{}); });
  }
}

template <class Real>
[[gnu::noinline]] void load_tile(const Columns& from, Slices slices, int64_t width, Real* values) {
  const int64_t count = slices.count * width;
  if (from.first == nullptr) {
    for (int64_t i = 0; i < count; ++i) values[i] = 1;
    return;
  }
  if (from.size == bytes_of<Real>)
    return gather(from, slices, width, reinterpret_cast<std::byte*>(values));
  Tile<Real> stored;
  gather(from, slices, width, reinterpret_cast<std::byte*>(stored.values));
  with_narrow_type<Real>(from.dtype, [&]<class T>(T) {
    const auto* elements = reinterpret_cast<const T*>(stored.values);
    if constexpr (std::is_integral_v<T>) {
      for (int64_t i = 0; i < count; ++i) {
        // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers
        values[i] = static_cast<Real>(load_vector<T>(elements + i));
      }
    } else {
      for_each_pack({0, count}, [&](int64_t at, auto left) {
        store<Order::natural>(values + at, load<Order::natural>(elements + at, left));
      });
    }
  });
}

template <class Real>
[[gnu::noinline]] void store_tile(const Columns& target, Range slices, int64_t width,
                                  const Real* values) {
  const Columns to = target;
  const int64_t count = slices.size() * width;
  Tile<Real> stored;
  if (to.size != bytes_of<Real>) {
    with_narrow_type<Real>(to.dtype, [&]<class T>(T) {
      auto* elements = reinterpret_cast<T*>(stored.values);
      if constexpr (std::is_integral_v<T>) {
        for (int64_t i = 0; i < count; ++i) store_vector(elements + i, static_cast<T>(values[i]));
      } else {
        for_each_pack({0, count}, [&](int64_t at, auto left) {
          store<Order::natural>(elements + at, load<Order::natural>(values + at, left));
        });
      }
    });
    values = stored.values;
  }
  const bool has_gaps = to.stride != width * to.size;
  const int64_t bytes = (has_gaps ? width : count) * to.size;
  with_row_copy(bytes, [&](auto copy) {
    for (int64_t i = 0; i < (has_gaps ? slices.size() : 1); ++i) {
      copy(to.first + ((slices.begin + i) * to.stride),
           reinterpret_cast<const std::byte*>(values) + (i * bytes));
    }
  });
}

// ---- Terms

template <class Real>
struct TermTiles {
  Tile<Real> x;
  Tile<Real> w;
  Tile<Real> p;
  Tile<Real> q;

  void load_segments(const TermColumns& terms, Slices segments) {
    if (terms.formula == Formula::value) return;
    load_tile(terms.p, segments, terms.width, p.values);
    load_tile(terms.q, segments, terms.width, q.values);
  }

  /// Evaluates the formula for `rows`, and leaves the terms in `x`.
  [[gnu::noinline]] void evaluate(const TermColumns& terms, Slices rows) {
    load_tile(terms.x, rows, terms.width, x.values);
    if (terms.w.first != nullptr) load_tile(terms.w, rows, terms.width, w.values);
    if constexpr (std::is_floating_point_v<Real>) {
      const int64_t count = rows.count * terms.width;
      using V = Vector<Real, vector_bytes / sizeof(Real)>;
      const auto exp = [](V value) __attribute__((always_inline)) { return exponential(value); };
      with_formula<V>(terms.formula, exp, [&](auto formula) {
        for (int64_t i = 0; i < count; i += vector_bytes / bytes_of<Real>) {
          const auto of = [i](const Tile<Real>& tile) { return load_vector<V>(tile.values + i); };
          store_vector(x.values + i, formula(of(x), of(w), of(p), of(q)));
        }
      });
    }
  }
};

// ---- Passes

/// The terms of a few consecutive positions. A running total can stay in a register for the whole
/// group.
template <class Real>
struct RowGroup {
  static constexpr int capacity = 4;

  int64_t first;  ///< The position of the first row.
  int64_t count;
  const Real* rows[capacity];  ///< Entries past `count` repeat the last row.
};

template <class Real, class Visit>
TILEWRIGHT_INLINE void for_each_group(const TermColumns& terms, int64_t segment,
                                      const int64_t* rows, int64_t length, Range positions,
                                      Visit visit) {
  constexpr int capacity = RowGroup<Real>::capacity;
  const auto visit_all = [&](Range range, auto row_at) {
    for (int64_t at = range.begin; at < range.end; at += capacity) {
      RowGroup<Real> group{at, min<int64_t>(capacity, range.end - at), {}};
      TILEWRIGHT_UNROLL
      for (int i = 0; i < capacity; ++i) group.rows[i] = row_at(min(at + i, range.end - 1));
      visit(group);
    }
  };

  const int64_t width = terms.width;
  const Columns x = terms.x;
  if (terms.formula == Formula::value && x.size == bytes_of<Real> &&
      width * x.size >= vector_bytes &&
      (reinterpret_cast<std::intptr_t>(x.first) & (x.size - 1)) == 0) {
    // Plain values need no conversion, so we read them in place. Later rows then arrive from memory
    // while earlier ones are being used.
    const ReadAhead ahead(width * x.size, x.stride);
    return visit_all(positions, [&](int64_t at) {
      const std::byte* row = x.first + ((rows != nullptr ? rows[at] : at) * x.stride);
      if (rows != nullptr) {
        prefetch_row(x.first, rows[min(at + 24, length - 1)] * x.stride, width * x.size);
      } else {
        ahead.lines(row, width * x.size);
      }
      return reinterpret_cast<const Real*>(row);
    });
  }
  TermTiles<Real> tiles;
  const int64_t step = min(pass_tile / width, positions.size());
  tiles.load_segments(terms, {step, segment, 0});
  for (int64_t first = positions.begin; first < positions.end; first += step) {
    const int64_t count = min(step, positions.end - first);
    tiles.evaluate(terms,
                   {count, first, 1, rows != nullptr ? rows + first : nullptr, length - first});
    visit_all({first, first + count},
              [&](int64_t at) { return tiles.x.values + ((at - first) * width); });
  }
}

/// Updates each column's minimum or maximum and its position. The earlier row wins a tie, and the
/// first NaN beats everything.
template <bool largest, class Real, class Offset>
TILEWRIGHT_INLINE void keep_best(const RowGroup<Real>& group, int64_t offset, int64_t width,
                                 Real* best, Offset* where) {
  using Values = Vector<Real, vector_bytes / sizeof(Real)>;
  using Offsets = Vector<Offset, vector_bytes / sizeof(Real)>;
  const Offsets first = Offsets{} + static_cast<Offset>(offset);
  constexpr int64_t step = vector_bytes / bytes_of<Real>;
  for (int64_t next = 0; next < width; next += step) {
    // The last vector may overlap the one before, since comparing a column twice is harmless.
    const int64_t col = max<int64_t>(min(next, width - step), 0);
    auto holder = load_vector<Values>((offset == 0 ? group.rows[0] : best) + col);
    Offsets holder_at = offset == 0 ? first : load_vector<Offsets>(where + col);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < group.capacity; ++i) {
      const auto challenger = load_vector<Values>(group.rows[i] + col);
      const Offsets wins = ~(largest ? challenger <= holder : challenger >= holder) &
                           (holder == holder);  // NOLINT(misc-redundant-expression)
      holder = wins ? challenger : holder;
      holder_at = wins ? first + i : holder_at;
    }
    store_vector(best + col, holder);
    store_vector(where + col, holder_at);
  }
}

/// Recomputes a fold's float64 or int64 sums with a carry word, because they may have overflowed. A
/// sum that did not overflow gets the same bits as before.
template <class Real>
[[gnu::noinline]] void add_with_carries(const TermColumns& terms, int64_t segment,
                                        const int64_t* rows, int64_t length, Range positions,
                                        Cell<Real>* cells) {
  for (int64_t col = 0; col < terms.width; ++col) cells[col] = Cell<Real>::empty(Combine::add);
  for_each_group<Real>(terms, segment, rows, length, positions, [&](const RowGroup<Real>& group) {
    for (int64_t i = 0; i < group.count; ++i) {
      for (int64_t col = 0; col < terms.width; ++col) {
        cells[col].add(folded<Real>(terms.formula, group.rows[i][col]));
      }
    }
  });
}

/// Whether every term is so small that no sum of a part's terms can overflow.
TILEWRIGHT_INLINE bool are_small(const RowGroup<int64_t>& group, int64_t width) {
  constexpr std::uint64_t limit = (std::uint64_t{1} << 62) / MeanPlan::segment_part_steps;
  std::uint64_t bits = 0;
  for (int64_t col = 0; col < width; ++col) {
    TILEWRIGHT_UNROLL
    for (const int64_t* row : group.rows) bits |= static_cast<std::uint64_t>(row[col]) + limit;
  }
  return bits < 2 * limit;
}

template <class Real>
void fold(const TermColumns& terms, Combine combine, int64_t segment, const int64_t* rows,
          int64_t length, Range positions, Cell<Total<Real>>* cells) {
  using T = Total<Real>;
  const int64_t width = terms.width;
  if (positions.size() == 0 || terms.x.first == nullptr) {
    for (int64_t col = 0; col < width; ++col) cells[col] = Cell<T>::empty(combine);
    return;
  }

  if (combine == Combine::add || combine == Combine::multiply) {
    Tile<T> totals;
    [[maybe_unused]] bool fits = true;
    for (int64_t col = 0; col < width; ++col) totals.values[col] = Cell<T>::empty(combine).value;
    for_each_group<Real>(terms, segment, rows, length, positions, [&](const RowGroup<Real>& group) {
      if constexpr (std::is_integral_v<Real>) {
        if (terms.x.size == bytes_of<Real>) fits = fits && are_small(group, width);
      }
      T* own = totals.values;
      for (int64_t i = 0; i < group.count; ++i) {
        const Real* values = group.rows[i];
        if (terms.formula == Formula::excess) {
          for (int64_t col = 0; col < width; ++col)
            own[col] = plus<T>(own[col], folded<T>(Formula::excess, values[col]));
        } else if (combine == Combine::add) {
          for (int64_t col = 0; col < width; ++col) own[col] = plus<T>(own[col], values[col]);
        } else {
          for (int64_t col = 0; col < width; ++col) own[col] = times<T>(own[col], values[col]);
        }
      }
    });
    for (int64_t col = 0; col < width; ++col)
      cells[col] = Cell<T>::of(combine, totals.values[col], -1);
    if constexpr (std::is_same_v<Real, double>) {
      for (int64_t col = 0; col < width; ++col) fits &= __builtin_isfinite(totals.values[col]) != 0;
    }
    if constexpr (std::is_same_v<Real, T>) {
      if (combine == Combine::add && !fits)
        add_with_carries(terms, segment, rows, length, positions, cells);
    }
    return;
  }

  // Offsets within a part are small, so they can be as narrow as the values. One comparison mask
  // then selects both.
  Tile<Real> best;
  Tile<std::conditional_t<sizeof(Real) == 4, std::int32_t, int64_t>> where;
  for_each_group<Real>(terms, segment, rows, length, positions, [&](const RowGroup<Real>& group) {
    const int64_t offset = group.first - positions.begin;
    combine == Combine::max ? keep_best<true>(group, offset, width, best.values, where.values)
                            : keep_best<false>(group, offset, width, best.values, where.values);
  });
  for (int64_t col = 0; col < width; ++col) {
    const int64_t position = positions.begin + where.values[col];
    cells[col] = {best.values[col], rows != nullptr ? rows[position] : position};
  }
}

template <class Real>
void map(const TermColumns& terms, Range rows, const int64_t* segments, const Columns& out) {
  TermTiles<Real> tiles;
  int64_t existing[pass_tile];
  int64_t signs = 0;
  for (int64_t i = 0; i < rows.size(); ++i) {
    existing[i] = max<int64_t>(segments[i], 0);
    signs |= segments[i];
  }
  tiles.load_segments(terms, {rows.size(), 0, 0, existing, rows.size()});
  tiles.evaluate(terms, {rows.size(), rows.begin});
  for (int64_t i = 0; signs < 0 && i < rows.size(); ++i) {
    for (int64_t col = 0; segments[i] < 0 && col < terms.width; ++col) {
      tiles.x.values[(i * terms.width) + col] = 0;
    }
  }
  store_tile(out, rows, terms.width, tiles.x.values);
}

[[gnu::flatten]] void spread(const Columns& source, int64_t bytes, Range rows,
                             const int64_t* segments, const Columns& target, bool streaming) {
  const Columns from = source;
  const Columns out = target;
  const auto size = static_cast<std::size_t>(bytes);
  const auto for_each = [&](auto copy) {
    std::byte* to = out.first + (rows.begin * out.stride);
    const auto move = [&](int64_t i) {
      if (segments[i] >= 0) [[likely]] {
        copy(to, from.first + (segments[i] * from.stride));
      } else {
        __builtin_memset(to, 0, size);
      }
      to += out.stride;
    };
    if (size <= narrow_bytes) {
#pragma GCC unroll 4
      for (int64_t i = 0, count = rows.size(); i < count; ++i) move(i);
      return;
    }
    for (int64_t i = 0; i < rows.size(); ++i) {
      prefetch_row(from.first, segments[min(i + 8, rows.size() - 1)] * from.stride, bytes);
      move(i);
    }
  };
  if (!streaming || bytes < cache_line) return with_row_copy(bytes, for_each);
  for_each([&](std::byte* to, const std::byte* row) { copy_row(to, row, bytes, true); });
}

template <class Real>
constexpr RealKernels<Real> real_kernels() {
  RealKernels<Real> kernels{
      .load = [](const Columns& from, int64_t slice, int64_t width,
                 Real* values) { load_tile(from, {1, slice}, width, values); },
      .store = [](const Columns& to, int64_t slice, int64_t width,
                  const Real* values) { store_tile(to, {slice, slice + 1}, width, values); },
      .fold = fold<Real>,
      .map = nullptr,
  };
  if constexpr (std::is_floating_point_v<Real>) kernels.map = map<Real>;
  return kernels;
}

constexpr PassKernels pass_kernels{real_kernels<float>(), real_kernels<double>(),
                                   real_kernels<int64_t>(), spread};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::pass_kernels);
