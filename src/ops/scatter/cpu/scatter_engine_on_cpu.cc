// The CPU's `Engine`, which carries out the passes of every scatter operator but scatter_mean_div.
#include "ops/scatter/scatter_engine.h"

#include <utility>

#include "ops/scatter/cpu/index_groups.h"
#include "ops/scatter/cpu/mean_job.h"
#include "ops/scatter/cpu/pass_kernels.h"
#include "ops/scatter/cpu/segment_walk.h"
#include "ops/scatter/cpu/short_batches.h"

namespace tilewright::scatter {

using namespace on_cpu;

namespace {

static_assert(MeanPlan::max_tile_elements <= pass_tile);

/// An optional tensor, arranged by the grouping, whose rows have no gaps within them.
class Operand {
 public:
  Operand() = default;

  Operand(const TensorView& view, int axis)
      : batches_(view, axis),
        shape_{nullptr, view.strides[axis] * size_of(view.dtype), size_of(view.dtype), view.dtype} {
  }

  explicit operator bool() const { return shape_.size > 0; }

  Columns at(int64_t batch, int64_t col) const {
    Columns columns = shape_;
    if (*this)
      columns.first = const_cast<std::byte*>(batches_.at<std::byte>(batch)) + (col * shape_.size);
    return columns;
  }

 private:
  Rows batches_;
  Columns shape_{};
};

struct TermOperands {
  Formula formula;
  Operand x;
  Operand w;
  Operand p;
  Operand q;

  TermColumns at(int64_t batch, Range cols) const {
    return {formula,
            cols.size(),
            x.at(batch, cols.begin),
            w.at(batch, cols.begin),
            p.at(batch, cols.begin),
            q.at(batch, cols.begin)};
  }
};

/// The `Reducer` with which SegmentWalk computes a fold.
template <class Real>
struct Folder {
  using Value = scatter::Total<Real>;
  using Total = Cell<Value>;

  const PassKernels& all_kernels;
  int64_t length;
  Finish how;
  TermOperands terms;
  Operand start;
  Operand factor;
  Operand out;
  Operand arg;

  const RealKernels<Real>& kernels() const { return all_kernels; }

  void total(const MeanPlan::Unit& unit, const SortedIndex& sorted, int64_t segment,
             Range positions, Total* cells) const {
    kernels().fold(terms.at(unit.batch, unit.cols), how.combine, segment, sorted.rows,
                   sorted.length, positions, cells);
  }

  void merge(Total& cell, const Total& other) const { cell.merge(how.combine, other); }

  void store(const MeanPlan::Unit& unit, int64_t segment, int64_t count, const Total* cells) const {
    using Row = std::array<Real, pass_tile>;
    const int64_t width = unit.cols.size();
    const auto load = [&](const Operand& operand, Row& values) {
      if (operand)
        kernels().load(operand.at(unit.batch, unit.cols.begin), segment, width, values.data());
      return [&values, exists = static_cast<bool>(operand)](std::size_t col) -> Value {
        return exists ? values[col] : 1;
      };
    };
    std::array<Row, 4> rows;
    const auto start_at = load(start, rows[0]);
    const auto p_at = load(terms.p, rows[1]);
    const auto factor_at = load(factor, rows[2]);
    std::array<int64_t, pass_tile> winners;
    const auto finish_all = [&](Finish known, bool has_start) __attribute__((always_inline)) {
      for (std::size_t col = 0; col < static_cast<std::size_t>(width); ++col) {
        const Total result = finish<Real>(
            known, cells[col], {count, has_start, start_at(col), p_at(col), factor_at(col)});
        rows[3][col] = static_cast<Real>(result.value);
        winners[col] = result.arg >= 0 ? result.arg : length;
      }
    };
    // The commonest endings are passed as constants, so that their loops compile without branches.
    if (how.ending == Ending::extreme && !start) {
      finish_all({how.combine, Ending::extreme}, false);
    } else if (how.ending == Ending::mean && start) {
      finish_all({Combine::add, Ending::mean}, true);
    } else {
      finish_all(how, static_cast<bool>(start));
    }
    kernels().store(out.at(unit.batch, unit.cols.begin), segment, width, rows[3].data());
    if (!arg) return;
    all_kernels.RealKernels<int64_t>::store(arg.at(unit.batch, unit.cols.begin), segment, width,
                                            winners.data());
  }
};

class CpuEngine final : public Engine {
 public:
  CpuEngine(cpu::Call& call, const Grouping& grouping)
      : Engine(call, grouping), shape_(grouping.shape), call_(call), groups_(call_, grouping) {
    if (has_short_batches(shape_)) short_.emplace(call, grouping, groups_);
  }

  void sum(const TensorView& src_view, const MutableTensorView& out_view, bool mean,
           const ScatterOptions& options) override {
    if (element_count(out_view) == 0) return;
    if (short_) {
      return short_->fold({{src_view},
                           {Combine::add, mean ? Ending::mean : Ending::total},
                           options.include_out ? Optional(out_view) : std::nullopt},
                          out_view);
    }
    const DType dtype = src_view.dtype;
    const Hardware hardware = hardware_for(dtype);
    const MeanPlan plan = grouping().is_indptr
                              ? make_segment_plan(shape_, dtype, hardware)
                              : make_mean_plan(shape_, dtype, groups_.is_sorted(), hardware);
    const bool tables = plan.method == MeanPlan::Method::tables;
    const int axis = grouping().batch_axes;
    const int dense_axes =
        src_view.rank() - axis - (tables && shape_.width <= MeanPlan::max_narrow_width ? 0 : 1);
    const TensorView src = call_.input(src_view, dense_axes);
    const MutableTensorView out = call_.output(out_view, dense_axes, options.include_out);
    const MeanJob job{
        .plan = plan,
        .dtype = dtype,
        .src = Rows(src, axis),
        .src_stride = src.strides[axis],
        .index = tables ? groups_.segments() : TensorView(),
        .out = MutableRows(out, axis),
        .out_stride = out.strides[axis],
        .include_out = options.include_out,
        .divide = mean,
    };
    tables ? mean_by_tables(call_, job) : mean_by_segments(call_, job, groups_.sorted());
  }

  void fold(const Fold& fold, const MutableTensorView& out_view) override {
    if (element_count(out_view) == 0) return;
    if (short_) return short_->fold(fold, out_view);
    const MutableTensorView out = output(out_view);
    const MutableTensorView arg = fold.arg ? output(*fold.arg) : MutableTensorView();
    const MeanPlan plan = make_segment_plan(shape_, out_view.dtype, hardware_for(out_view.dtype));
    with_real_type(out_view.dtype, [&]<class Real>() {
      const Folder<Real> folder{kernels(),           shape_.length,
                                fold.finish,         operands(fold.terms),
                                operand(fold.start), operand(fold.factor),
                                operand(out),        fold.arg ? operand(arg) : Operand()};
      SegmentWalk(call_, plan, groups_.sorted(), folder).run();
    });
  }

  void map(const Terms& given, const MutableTensorView& out_view) override {
    // With no segments every row is zero, and a spread writes those zeros without reading its
    // source.
    if (shape_.segments == 0) return spread(out_view, out_view);
    if (short_) return short_->map(given, out_view);
    const TermOperands terms = operands(given);
    const MutableTensorView out = output(out_view);
    const Operand target = operand(out);
    with_real_type(out_view.dtype, [&]<class Real>() {
      const RealKernels<Real>& real = kernels();
      for_each_tile(out_view.dtype, pass_tile,
                    [&](int64_t batch, Tile tile, const int64_t* segments) {
                      real.map(terms.at(batch, tile.cols), tile.rows, segments,
                               target.at(batch, tile.cols.begin));
                    });
    });
  }

  void spread(const TensorView& segments_view, const MutableTensorView& out_view) override {
    // ShortBatches would copy a source that has gaps, which pays only if most of it is read.
    if (short_ && (is_dense(segments_view) || !is_sparse(shape_))) {
      return short_->spread(segments_view, out_view);
    }
    const Operand source = operand(segments_view);
    const MutableTensorView out = output(out_view);
    const Operand target = operand(out);
    const int64_t size = size_of(out_view.dtype);
    const bool streaming = call_.should_stream(out, cpu::Stores::row_by_row);
    for_each_tile(
        out_view.dtype, 16 * pass_tile, [&](int64_t batch, Tile tile, const int64_t* segments) {
          kernels().spread(source.at(batch, tile.cols.begin), tile.cols.size() * size, tile.rows,
                           segments, target.at(batch, tile.cols.begin), streaming);
        });
  }

  void place(const TensorView& values_view, const TensorView& arg_view,
             const MutableTensorView& out_view) override {
    if (short_) return short_->place(values_view, arg_view, out_view);
    const Operand values = operand(values_view);
    const Operand args = operand(arg_view);
    const MutableTensorView out = output(out_view);
    const Operand target = operand(out);
    const int64_t size = size_of(out_view.dtype);
    const auto for_each_slice = [&](int64_t length, auto visit) {
      const Split split(shape_.batches * length, hardware_for(out_view.dtype).workers);
      cpu::for_each_unit(split, [&](int64_t, int64_t i) { visit(i / length, i % length); });
    };
    for_each_slice(shape_.length, [&](int64_t batch, int64_t row) {
      const Columns to = target.at(batch, 0);
      std::fill_n(to.first + (row * to.stride), shape_.width * size, std::byte{});
    });
    with_bits_type(out_view.dtype, [&]<class T>() {
      for_each_slice(shape_.segments, [&](int64_t batch, int64_t segment) {
        const Columns from = values.at(batch, 0);
        const Columns arg = args.at(batch, 0);
        const Columns to = target.at(batch, 0);
        for (int64_t col = 0; col < shape_.width; ++col) {
          const auto row = read<int64_t>(arg.first + (segment * arg.stride) + (col * arg.size));
          if (row < 0 || row >= shape_.length) continue;
          write(to.first + (row * to.stride) + (col * size),
                read<T>(from.first + (segment * from.stride) + (col * size)));
        }
      });
    });
  }

  void write_plan(const MutableTensorView& plan) override {
    const SortedIndex& sorted = groups_.sorted();
    const MutableTensorView out = call_.output(plan, 1);
    auto* words = static_cast<std::byte*>(out.data);
    const auto append = [&](int64_t value) {
      write(std::exchange(words, words + sizeof value), value);
    };
    std::for_each_n(sorted.offsets, shape_.segments + 1, append);
    for (int64_t i = 0; i < shape_.length; ++i) append(sorted.rows != nullptr ? sorted.rows[i] : i);
  }

 private:
  const PassKernels& kernels() const { return call_.kernels<PassKernels>(); }

  Hardware hardware_for(DType dtype) const {
    const int64_t slices = shape_.batches * (shape_.length + shape_.segments);
    return call_.hardware((slices * shape_.width * size_of(dtype)) + byte_count(grouping().index));
  }

  Operand operand(const Optional& view) {
    return view ? Operand(input(*view), grouping().batch_axes) : Operand();
  }

  TermOperands operands(const Terms& terms) {
    return {terms.formula, operand(terms.x), operand(terms.w), operand(terms.p), operand(terms.q)};
  }

  /// Calls `visit(batch, tile, segments)` in parallel, for tiles of up to `elements` elements.
  /// `segments` holds the segment of each of the tile's rows.
  template <class Visit>
  void for_each_tile(DType dtype, int64_t elements, Visit visit) {
    const TensorView index = groups_.segments();
    const int64_t cols = std::min(shape_.width, elements);
    const int64_t rows = std::min(elements / cols, pass_tile);
    const int64_t across = ceil_div(shape_.width, cols);
    const int64_t down = ceil_div(shape_.length, rows);
    const Split split(shape_.batches * down * across, hardware_for(dtype).workers);
    cpu::for_each_unit(split, [&](int64_t, int64_t unit) {
      std::array<int64_t, pass_tile> segments;
      const int64_t batch = unit / across / down;
      const Tile tile{nth_part(unit / across % down, rows, shape_.length),
                      nth_part(unit % across, cols, shape_.width)};
      const int64_t first = (grouping().lists() > 1 ? batch * shape_.length : 0) + tile.rows.begin;
      with_index_type(index.dtype, [&]<class T>() {
        const T* entries = static_cast<const T*>(index.data) + first;
        for (int64_t i = 0; i < tile.rows.size(); ++i) segments.data()[i] = read<T>(entries + i);
      });
      visit(batch, tile, segments.data());
    });
  }

  Shape shape_;
  cpu::Call& call_;
  Groups groups_;
  std::optional<ShortBatches> short_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(cpu::Call& call, const Grouping& grouping) {
  return std::make_unique<CpuEngine>(call, grouping);
}

}  // namespace tilewright::scatter
