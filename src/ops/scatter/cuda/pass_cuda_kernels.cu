// The GPU kernels of the general passes that scatter_engine.h describes: fold, map, spread and
// place.
#include "ops/scatter/cuda/pass_cuda_kernels.h"

#include "ops/scatter/cuda/mean_arithmetic.cuh"
#include "ops/scatter/cuda/pass_operands.cuh"
#include "ops/scatter/cuda/thread_team.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

/// Evaluates the formula on rows of one segment, and leaves the terms in `x`.
template <class Real, int rows, int pack>
__device__ void evaluate(Formula formula, Real (&x)[rows][pack], const Real (&w)[rows][pack],
                         const Real (&p)[pack], const Real (&q)[pack]) {
  if constexpr (std::is_floating_point_v<Real>) {
    with_formula<Real>(
        formula, [](Real value) { return std::exp(value); },
        [&](auto term) {
#pragma unroll
          for (int k = 0; k < rows; ++k) {
#pragma unroll
            for (int e = 0; e < pack; ++e) x[k][e] = term(x[k][e], w[k][e], p[e], q[e]);
          }
        });
  }
}

/// Drops the first of `values`, and appends `last`. This lets a loop that is not unrolled walk
/// through registers, which cannot be indexed at run time.
template <class T, int count>
__device__ void shift_in(T (&values)[count], T last) {
#pragma unroll
  for (int e = 1; e < count; ++e) values[e - 1] = values[e];
  values[count - 1] = last;
}

__device__ int64_t segment_of(const Sizes& sizes, int64_t batch, uint32_t key) {
  return sizes.lists == 1 ? key : key - (batch * sizes.segments);
}

/// A `Cell` as a lane holds it. Rows are numbered in 32 bits, and a sum of floats has no carry
/// while it is finite, so for floats `arg` needs only one register.
template <class Real>
struct HeldCell {
  using Whole = Cell<Total<Real>>;
  using Arg = std::conditional_t<std::is_same_v<Real, float>, std::int32_t, int64_t>;

  Total<Real> value;
  Arg arg;

  static __device__ HeldCell of(const Whole& cell) {
    return {cell.value, static_cast<Arg>(cell.arg)};
  }
  __device__ Whole whole() const { return {value, arg}; }

  __device__ void merge(Combine combine, const Whole& other) {
    Whole cell = whole();
    cell.merge(combine, other);
    *this = of(cell);
  }
};

/// A lane's totals of one pack of columns, over its share of one task.
template <class Real, int pack>
class Folder {
 public:
  using Value = Total<Real>;
  using Held = HeldCell<Real>;

  __device__ Folder(const FoldArgs& args, const Team& team, uint32_t key)
      : args_(args),
        team_(team),
        batch_(batch_of(args.sizes, team.copy, key)),
        segment_(segment_of(args.sizes, batch_, key)) {
#pragma unroll
    for (Held& cell : cells_) cell = Held::of(Cell<Value>::empty(args.finish.combine));
  }

  /// Ranges of rows must be added in ascending order, and before any node.
  __device__ void add_rows(uint32_t begin, uint32_t end) {
    constexpr int batch = sizeof(Real) * pack == 4 ? 8 : rows_in_flight;
    constexpr int unpacked = pack == 8 ? 1 : batch;  // more would not fit in registers
    const TermOperands& terms = args_.terms;
    const Column xs = column(terms.x);
    const Column ws = column(terms.w);
    Real p[1][pack];
    SegmentSlices<Real, pack, 1>(column(terms.p), {segment_}).unpack(0, p);
    Real q[pack];
#pragma unroll
    for (Real& value : q) value = 1;
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += batch * team_.slots) {
      int rows[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        rows[k] = __ldg(args_.sorted.order + min(at + (k * team_.slots), end - 1));
      }
      const RowSlices<Real, pack, batch> x_slices(xs, rows);
      const RowSlices<Real, pack, batch> w_slices(ws, rows);
#pragma unroll
      for (int first = 0; first < batch; first += unpacked) {
        Real x[unpacked][pack];
        Real w[unpacked][pack];
        x_slices.unpack(first, x);
        w_slices.unpack(first, w);
        evaluate(terms.formula, x, w, p[0], q);
#pragma unroll
        for (int k = first; k < first + unpacked; ++k) {
          if (at + (k * team_.slots) < end) add_terms(x[k - first], rows[k]);
        }
      }
    }
  }

  __device__ void add_nodes(FoldArgs::Level level, uint32_t begin, uint32_t end) {
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += team_.slots) {
      Cell<Value> others[pack];
#pragma unroll
      for (int e = 0; e < pack; ++e) others[e] = node(level, at)[e];
#pragma unroll
      for (int e = 0; e < pack; ++e) cells_[e].merge(args_.finish.combine, others[e]);
    }
  }

  /// Merges the totals of the team's slots. The whole warp must call this.
  __device__ void reduce(int team_size) {
#pragma unroll 1
    for (int bit = args_.layout.lanes; bit < team_size; bit *= 2) {
#pragma unroll
      for (Held& cell : cells_) {
        cell.merge(args_.finish.combine, {__shfl_xor_sync(all_lanes, cell.value, bit),
                                          __shfl_xor_sync(all_lanes, cell.arg, bit)});
      }
    }
  }

  __device__ void store_node() const {
#pragma unroll
    for (int e = 0; e < pack; ++e) node(args_.level, team_.task)[e] = cells_[e].whole();
  }

  /// This uses up the totals. Its loop is not unrolled, because `finish` is long.
  __device__ void store_segment(uint32_t count) {
    Real results[pack] = {};
#pragma unroll 1
    for (int e = 0; e < pack; ++e) {
      const auto own = [&](const Operand& operand) -> Value {
        return column(operand, e).template load<Real>(segment_);
      };
      const Cell<Value> result = finish<Real>(
          args_.finish, cells_[0].whole(),
          {count, args_.start.size > 0, own(args_.start), own(args_.terms.p), own(args_.factor)});
      shift_in(cells_, Held{});
      shift_in(results, static_cast<Real>(result.value));
      if (args_.arg.size == 0) continue;
      *reinterpret_cast<int64_t*>(column(args_.arg, e).at(segment_)) =
          result.arg >= 0 ? result.arg : args_.sizes.length;
    }
    column(args_.out).store_pack(segment_, results);
  }

 private:
  __device__ Column column(const Operand& operand, int e = 0) const {
    return {operand, batch_, team_.col + e};
  }

  __device__ void add_terms(const Real (&terms)[pack], int row) {
    const Combine combine = args_.finish.combine;
    const auto for_each = [&](auto add) {
#pragma unroll
      for (int e = 0; e < pack; ++e) add(cells_[e], folded<Value>(args_.terms.formula, terms[e]));
    };
    if (combine == Combine::multiply) {
      for_each([](Held& cell, Value term) { cell.value = times(cell.value, term); });
    } else if (combine != Combine::add) {
      // The sort is stable, so a lane's rows ascend, and a tie goes to the row that is held.
      for_each([&](Held& cell, Value term) {
        if (beats(combine == Combine::max, term, cell.value) | (cell.arg < 0)) cell = {term, row};
      });
    } else if constexpr (std::is_same_v<Real, float>) {
      // No carry is needed, because a sum of floats cannot overflow a double.
      for_each([](Held& cell, Value term) { cell.value += term; });
    } else {
      for_each([](Held& cell, Value term) { cell.merge(Combine::add, {term, 0}); });
    }
  }

  __device__ Cell<Value>* node(FoldArgs::Level level, uint32_t number) const {
    const Sizes& sizes = args_.sizes;
    auto* leaves = static_cast<Cell<Value>*>(args_.nodes);
    if (level == FoldArgs::Level::leaves)
      return leaves + team_.node_offset(args_.layout, sizes.leaves(), number);
    return leaves + (sizes.copies * sizes.leaves() * args_.layout.width) +
           team_.node_offset(args_.layout, sizes.branches(), number);
  }

  const FoldArgs& args_;
  const Team& team_;
  int64_t batch_;
  int64_t segment_;
  Held cells_[pack];
};

template <class Real, int pack>
__global__ void __launch_bounds__(mean_threads, 2) fold(const __grid_constant__ FoldArgs args) {
  using Level = FoldArgs::Level;
  const Sizes& sizes = args.sizes;
  const Level level = args.level;
  const Team team(args.layout, pack,
                  level == Level::segments ? sizes.keys()
                  : level == Level::leaves ? sizes.leaves()
                                           : sizes.branches(),
                  args.team);
  int key = -1;
  if (team.copy < sizes.copies) {
    key = level == Level::segments ? static_cast<int>(team.task)
          : level == Level::leaves ? args.sorted.owners[team.task]
                                   : branch_owner(args.sorted, team.task);
  }
  const bool works = key >= 0 && team.col < args.layout.width;
  Folder<Real, pack> folder(args, team, max(key, 0));

  // The ranges are listed before any is added, so that the code to add them is compiled only once.
  uint2 rows[2] = {};
  uint2 leaves[2] = {};
  uint2 branches = {};
  uint32_t count = 0;
  if (works && level == Level::segments) {
    const uint32_t begin = args.sorted.offsets[key];
    count = args.sorted.offsets[key + 1] - begin;
    const auto into = [](uint2(&ranges)[2]) {
      return [&ranges](uint32_t first, uint32_t end) {
        ranges[0] = ranges[1];
        ranges[1] = {first, end};
      };
    };
    cover(begin, begin + count, into(rows), into(leaves),
          [&](uint32_t first, uint32_t end) { branches = {first, end}; });
  } else if (works && level == Level::leaves) {
    rows[0] = {team.task * tree_fan, (team.task + 1) * tree_fan};
  } else if (works) {
    leaves[0] = {team.task * tree_fan, (team.task + 1) * tree_fan};
  }
  if (args.terms.x.size > 0) {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const uint2 own = i == 0 ? rows[0] : rows[1];
      if (own.x < own.y) folder.add_rows(own.x, own.y);
    }
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      const uint2 own = i == 0 ? leaves[0] : i == 1 ? leaves[1] : branches;
      folder.add_nodes(i < 2 ? Level::leaves : Level::branches, own.x, own.y);
    }
  }

  folder.reduce(args.team);
  if (!works || team.slot != 0) return;
  level == Level::segments ? folder.store_segment(count) : folder.store_node();
}

struct Place {
  int64_t batch;
  int64_t slice;
  int64_t col;

  __device__ explicit Place(const Elements& elements) {
    const Division row = divide(thread_number(), elements.width);
    const Division list = divide(row.quotient, elements.length);
    batch = list.quotient;
    slice = list.remainder;
    col = row.remainder;
  }

  /// The segment of a row of this thread's batch, or -1 if the row has none.
  __device__ int64_t segment(const Elements& elements, int64_t row) const {
    const Sizes& sizes = elements.sizes;
    const uint32_t key = elements.keys[(sizes.lists == 1 ? 0 : batch * sizes.length) + row];
    return key < sizes.keys() ? segment_of(sizes, batch, key) : -1;
  }
};

template <class Real, int pack>
__global__ void __launch_bounds__(mean_threads, 3) map(const __grid_constant__ MapArgs args) {
  const Elements& elements = args.elements;
  if (thread_number() >= elements.count) return;
  const Place own(elements);
  const auto column = [&](const Operand& operand) {
    return Column(operand, own.batch, own.col * pack);
  };
  const auto row_of = [&](int k) { return own.slice + (k * elements.length.value); };

  // A row or a segment that does not exist is replaced by one that does, so no load is in a branch.
  int64_t rows[map_rows];
#pragma unroll
  for (int k = 0; k < map_rows; ++k)
    rows[k] = row_of(k) < elements.sizes.length ? row_of(k) : own.slice;
  const RowSlices<Real, pack, map_rows> xs(column(args.terms.x), rows);
  const RowSlices<Real, pack, map_rows> ws(column(args.terms.w), rows);
  int64_t segments[map_rows];
  bool has_segment[map_rows];
#pragma unroll
  for (int k = 0; k < map_rows; ++k) {
    const int64_t segment = own.segment(elements, rows[k]);
    has_segment[k] = segment >= 0;
    segments[k] = max(segment, int64_t{0});
  }
  const SegmentSlices<Real, pack, map_rows> ps(column(args.terms.p), segments);
  const SegmentSlices<Real, pack, map_rows> qs(column(args.terms.q), segments);

  const Column out = column(args.out);
#pragma unroll
  for (int k = 0; k < map_rows; ++k) {
    if (row_of(k) >= elements.sizes.length) break;
    Real x[1][pack] = {};
    if (has_segment[k]) {
      Real w[1][pack];
      Real p[1][pack];
      Real q[1][pack];
      xs.unpack(k, x);
      ws.unpack(k, w);
      ps.unpack(k, p);
      qs.unpack(k, q);
      evaluate(args.terms.formula, x, w, p[0], q[0]);
    }
    out.store_pack(rows[k], x[0]);
  }
}

template <class Unit>
__global__ void spread(const __grid_constant__ SpreadArgs args) {
  if (thread_number() >= args.elements.count) return;
  const Place own(args.elements);
  const auto unit = [&](const Operand& operand, int64_t slice) {
    return reinterpret_cast<Unit*>(Column(operand, own.batch, 0).at(slice)) + own.col;
  };
  const int64_t segment = own.segment(args.elements, own.slice);
  const Unit value = segment >= 0 ? __ldg(unit(args.source, segment)) : Unit{};
  if constexpr (sizeof(Unit) >= 8) {
    store_vector(unit(args.out, own.slice), value);
  } else {
    *unit(args.out, own.slice) = value;
  }
}

__global__ void place(const __grid_constant__ PlaceArgs args) {
  if (thread_number() >= args.elements.count) return;
  const Place own(args.elements);
  const auto row =
      *reinterpret_cast<const int64_t*>(Column(args.arg, own.batch, own.col).at(own.slice));
  if (row < 0 || row >= args.elements.sizes.length) return;
  const auto* from =
      reinterpret_cast<const uint16_t*>(Column(args.values, own.batch, own.col).at(own.slice));
  auto* to = reinterpret_cast<uint16_t*>(Column(args.out, own.batch, own.col).at(row));
  for (int i = 0; i < args.out.size / 2; ++i) to[i] = from[i];
}

}  // namespace

Kernel<FoldArgs> fold_kernel(DType real, int pack) {
  if (pack > 1) return pack == 4 ? entry<fold<float, 4>>() : entry<fold<float, 8>>();
  if (real == DType::float32) return entry<fold<float, 1>>();
  return real == DType::float64 ? entry<fold<double, 1>>() : entry<fold<int64_t, 1>>();
}

Kernel<MapArgs> map_kernel(DType real, int pack) {
  if (pack > 1) return pack == 4 ? entry<map<float, 4>>() : entry<map<float, 8>>();
  return real == DType::float32 ? entry<map<float, 1>>() : entry<map<double, 1>>();
}

Kernel<SpreadArgs> spread_kernel(int unit_bytes) {
  switch (unit_bytes) {
    case 1: return entry<spread<uint8_t>>();
    case 2: return entry<spread<uint16_t>>();
    case 4: return entry<spread<uint32_t>>();
    case 8: return entry<spread<uint2>>();
    default: return entry<spread<uint4>>();
  }
}

Kernel<PlaceArgs> place_kernel() { return entry<place>(); }

}  // namespace tilewright::scatter::on_cuda
