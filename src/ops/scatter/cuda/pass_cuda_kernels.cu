// The GPU kernels of the general passes that scatter_engine.h describes: fold, map, spread and
// place.
#include "ops/scatter/cuda/pass_cuda_kernels.h"

#include "ops/scatter/cuda/mean_arithmetic.cuh"
#include "ops/scatter/cuda/thread_team.cuh"

namespace tilewright::scatter::on_cuda {
namespace {

using namespace cuda;

/// One column of one batch of an operand.
class Column {
 public:
  __device__ Column(const Operand& operand, int64_t batch, int64_t col)
      : operand_(operand), first_(row_at<char>(operand.batches, batch) + (col * operand.size)) {}

  __device__ bool exists() const { return operand_.size > 0; }
  __device__ char* at(int64_t slice) const { return first_ + (slice * operand_.stride); }

  /// Loads several slices, or ones if the operand is absent. The test of the dtype is outside the
  /// loads, so that no load waits for another.
  template <class Real, class Slice, int count>
  __device__ void load(const Slice (&slices)[count], Real (&values)[count]) const {
    const auto load_as = [&]<class T>(T) {
      T stored[count];
#pragma unroll
      for (int k = 0; k < count; ++k) stored[k] = *reinterpret_cast<const T*>(at(slices[k]));
#pragma unroll
      for (int k = 0; k < count; ++k) {
        if constexpr (std::is_class_v<T>) {
          values[k] = widen(stored[k]);
        } else {
          values[k] = stored[k];  // NOLINT(bugprone-signed-char-misuse): these are numbers
        }
      }
    };
#pragma unroll
    for (Real& value : values) value = 1;
    if (exists()) with_stored_type<Real>(load_as);
  }

  template <class Real>
  __device__ Real load(int64_t slice) const {
    Real value[1];
    load({slice}, value);
    return value[0];
  }

  template <class Real>
  __device__ void store(int64_t slice, Real value) const {
    with_stored_type<Real>([&]<class T>(T) {
      if constexpr (std::is_class_v<T>) {
        *reinterpret_cast<T*>(at(slice)) = round_to<T>(value);
      } else {
        *reinterpret_cast<T*>(at(slice)) = static_cast<T>(value);
      }
    });
  }

 private:
  template <class Real, class Body>
  __device__ void with_stored_type(Body body) const {
    const DType dtype = operand_.dtype;
    if constexpr (std::is_same_v<Real, float>) {
      if (dtype == DType::float16) return body(Half{});
      if (dtype == DType::bfloat16) return body(BFloat16{});
    } else if constexpr (std::is_integral_v<Real>) {
      if (dtype == DType::int8) return body(std::int8_t{});
      if (dtype == DType::int16) return body(std::int16_t{});
      if (dtype == DType::int32) return body(std::int32_t{});
      if (dtype == DType::uint8) return body(uint8_t{});
      if (dtype == DType::uint16) return body(uint16_t{});
      if (dtype == DType::uint32) return body(uint32_t{});
    }
    body(Real{});
  }

  const Operand& operand_;
  char* first_;
};

/// Evaluates the formula, and leaves the terms in `x`.
template <class Real, int count>
__device__ void evaluate(Formula formula, Real (&x)[count], const Real (&w)[count], Real p,
                         Real q) {
  if constexpr (std::is_floating_point_v<Real>) {
    with_formula<Real>(
        formula, [](Real value) { return std::exp(value); },
        [&](auto term) {
#pragma unroll
          for (int k = 0; k < count; ++k) x[k] = term(x[k], w[k], p, q);
        });
  }
}

__device__ int64_t segment_of(const Sizes& sizes, int64_t batch, uint32_t key) {
  return sizes.lists == 1 ? key : key - (batch * sizes.segments);
}

/// A lane's total of one column, over its share of one task.
template <class Real>
class Folder {
 public:
  using Value = Total<Real>;

  __device__ Folder(const FoldArgs& args, const Team& team, uint32_t key)
      : args_(args),
        team_(team),
        batch_(batch_of(args.sizes, team.copy, key)),
        segment_(segment_of(args.sizes, batch_, key)),
        cell_(Cell<Value>::empty(args.finish.combine)) {}

  __device__ void add_rows(uint32_t begin, uint32_t end) {
    constexpr int batch = sizeof(Real) == 4 ? 8 : 4;
    const TermOperands& terms = args_.terms;
    const Column xs = column(terms.x);
    const Column ws = column(terms.w);
    const auto p = column(terms.p).template load<Real>(segment_);
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += batch * team_.slots) {
      int rows[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        rows[k] = __ldg(args_.sorted.order + min(at + (k * team_.slots), end - 1));
      }
      Real x[batch];
      Real w[batch];
      xs.load(rows, x);
      ws.load(rows, w);
      evaluate(terms.formula, x, w, p, Real{1});
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (at + (k * team_.slots) < end) {
          const Combine combine = args_.finish.combine;
          const Value term = folded<Value>(terms.formula, x[k]);
          if (std::is_same_v<Real, float> && combine == Combine::add) {
            // No carry is needed, because a sum of floats cannot overflow a double.
            cell_.value = plus(cell_.value, term);
          } else {
            cell_.merge(combine, Cell<Value>::of(combine, term, rows[k]));
          }
        }
      }
    }
  }

  __device__ void add_nodes(FoldArgs::Level level, uint32_t begin, uint32_t end) {
#pragma unroll 1
    for (uint32_t at = begin + team_.slot; at < end; at += team_.slots) {
      cell_.merge(args_.finish.combine, node(level, at));
    }
  }

  /// Merges the totals of the team's slots. The whole warp must call this.
  __device__ void reduce(int team_size) {
    for (int bit = args_.layout.lanes; bit < team_size; bit *= 2) {
      cell_.merge(args_.finish.combine, {__shfl_xor_sync(all_lanes, cell_.value, bit),
                                         __shfl_xor_sync(all_lanes, cell_.arg, bit)});
    }
  }

  __device__ void store_node() const { node(args_.level, team_.task) = cell_; }

  __device__ void store_segment(uint32_t count) const {
    const auto own = [&](const Operand& operand) -> Value {
      return column(operand).template load<Real>(segment_);
    };
    const Cell<Value> result = finish<Real>(
        args_.finish, cell_,
        {count, args_.start.size > 0, own(args_.start), own(args_.terms.p), own(args_.factor)});
    column(args_.out).store(segment_, static_cast<Real>(result.value));
    if (args_.arg.size == 0) return;
    *reinterpret_cast<int64_t*>(column(args_.arg).at(segment_)) =
        result.arg >= 0 ? result.arg : args_.sizes.length;
  }

 private:
  __device__ Column column(const Operand& operand) const { return {operand, batch_, team_.col}; }

  __device__ Cell<Value>& node(FoldArgs::Level level, uint32_t number) const {
    const Sizes& sizes = args_.sizes;
    auto* leaves = static_cast<Cell<Value>*>(args_.nodes);
    if (level == FoldArgs::Level::leaves)
      return leaves[team_.node_offset(args_.layout, sizes.leaves(), number)];
    return leaves[(sizes.copies * sizes.leaves() * args_.layout.width) +
                  team_.node_offset(args_.layout, sizes.branches(), number)];
  }

  const FoldArgs& args_;
  const Team& team_;
  int64_t batch_;
  int64_t segment_;
  Cell<Value> cell_;
};

template <class Real>
__global__ void __launch_bounds__(mean_threads, 2) fold(const __grid_constant__ FoldArgs args) {
  using Level = FoldArgs::Level;
  const Sizes& sizes = args.sizes;
  const Level level = args.level;
  const int team_size = level == Level::segments ? args.team : warp_size;
  const Team team(args.layout, 1,
                  level == Level::segments ? sizes.keys()
                  : level == Level::leaves ? sizes.leaves()
                                           : sizes.branches(),
                  team_size);
  int key = -1;
  if (team.copy < sizes.copies) {
    key = level == Level::segments ? static_cast<int>(team.task)
          : level == Level::leaves ? args.sorted.owners[team.task]
                                   : branch_owner(args.sorted, team.task);
  }
  const bool works = key >= 0 && team.col < args.layout.width;
  Folder<Real> folder(args, team, max(key, 0));

  // The ranges are listed before any is added, so that the code for rows is compiled only once.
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
    for (const uint2& own : leaves) folder.add_nodes(Level::leaves, own.x, own.y);
    folder.add_nodes(Level::branches, branches.x, branches.y);
  }

  folder.reduce(team_size);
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

  /// The segment of this thread's row, or -1 if the row has none.
  __device__ int64_t segment(const Elements& elements) const {
    const Sizes& sizes = elements.sizes;
    const uint32_t key = elements.keys[(sizes.lists == 1 ? 0 : batch * sizes.length) + slice];
    return key < sizes.keys() ? segment_of(sizes, batch, key) : -1;
  }
};

template <class Real>
__global__ void map(const __grid_constant__ MapArgs args) {
  if (thread_number() >= args.elements.count) return;
  const Place own(args.elements);
  const auto load = [&](const Operand& operand, int64_t slice) {
    return Column(operand, own.batch, own.col).load<Real>(slice);
  };
  const int64_t segment = own.segment(args.elements);
  Real x[1] = {};
  if (segment >= 0) {
    x[0] = load(args.terms.x, own.slice);
    evaluate(args.terms.formula, x, {load(args.terms.w, own.slice)}, load(args.terms.p, segment),
             load(args.terms.q, segment));
  }
  Column(args.out, own.batch, own.col).store(own.slice, x[0]);
}

template <class Unit>
__global__ void spread(const __grid_constant__ SpreadArgs args) {
  if (thread_number() >= args.elements.count) return;
  const Place own(args.elements);
  const auto unit = [&](const Operand& operand, int64_t slice) {
    return reinterpret_cast<Unit*>(Column(operand, own.batch, 0).at(slice)) + own.col;
  };
  const int64_t segment = own.segment(args.elements);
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

Kernel<FoldArgs> fold_kernel(DType real) {
  if (real == DType::float32) return entry<fold<float>>();
  return real == DType::float64 ? entry<fold<double>>() : entry<fold<int64_t>>();
}

Kernel<MapArgs> map_kernel(DType real) {
  return real == DType::float32 ? entry<map<float>>() : entry<map<double>>();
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
