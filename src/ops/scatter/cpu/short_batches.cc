// Treats a block of short batches as one batch, in which each has a range of segments to itself.
#include "ops/scatter/cpu/short_batches.h"

#include "ops/scatter/cpu/block_totals.h"

namespace tilewright::scatter::on_cpu {
namespace {

/// The same columns, from a later slice on.
Columns from(Columns columns, int64_t slice) {
  if (columns.first != nullptr) columns.first += slice * columns.stride;
  return columns;
}

/// A row's segment within its block. That of a row which has none stays -1.
int64_t in_block(int64_t first_of_batch, int64_t segment) {
  return (first_of_batch + segment) | (segment >> 63);
}

}  // namespace

bool has_short_batches(const Shape& shape) {
  if (shape.batches < 8 || shape.length == 0 || shape.segments == 0 || shape.width == 0)
    return false;
  // The general kernels take a row as a vector, so they catch up sooner on wider ones. They also
  // share out the rows of one batch, which pays once it is long.
  return shape.length <=
         (shape.width == 1 ? 16 * pass_tile : pass_tile / shape.width / shape.width);
}

struct ShortBatches::RowTile {
  NumberedRows rows;
  int64_t first_row;      ///< Among the rows of all batches.
  int64_t first_segment;  ///< The block's, among the segments of all batches.

  TermColumns part_of(TermColumns terms) const {
    terms.x = from(terms.x, first_row);
    terms.w = from(terms.w, first_row);
    terms.p = from(terms.p, first_segment);
    terms.q = from(terms.q, first_segment);
    return terms;
  }
};

ShortBatches::ShortBatches(cpu::Call& call, const Grouping& grouping, Groups& groups)
    : call_(call),
      kernels_(call.kernels<PassKernels>()),
      shape_(grouping.shape),
      index_(groups.segments()),
      shares_index_(grouping.lists() == 1),
      // A block's rows are one tile if they can be, and so are its segments.
      block_batches_(std::clamp<int64_t>(
          pass_tile / shape_.width / std::max(shape_.length, shape_.segments), 1, shape_.batches)),
      blocks_(ceil_div(shape_.batches, block_batches_),
              call.hardware(4 * shape_.batches * (shape_.length + shape_.segments) * shape_.width)
                  .workers),
      numbers_(call.scratch().take<int64_t>(shape_.length, block_batches_)) {
  with_index_type(index_.dtype, [&]<class T>() {
    for (int64_t batch = 0; batch < block_batches_; ++batch) {
      for (int64_t row = 0; row < shape_.length; ++row) {
        const int64_t own = shares_index_ ? read<T>(static_cast<const T*>(index_.data) + row) : 0;
        numbers_[(batch * shape_.length) + row] = in_block(batch * shape_.segments, own);
      }
    }
  });
}

Columns ShortBatches::slices(const Optional& view) const {
  if (!view) return {};
  const int64_t size = size_of(view->dtype);
  const void* data = call_.input(*view, view->rank()).data;
  return {static_cast<std::byte*>(const_cast<void*>(data)), shape_.width * size, size, view->dtype};
}

Columns ShortBatches::output_slices(const MutableTensorView& view) const {
  return slices(call_.output(view, view.rank()));
}

TermColumns ShortBatches::slices(const Terms& terms) const {
  return {terms.formula,   shape_.width,    slices(terms.x),
          slices(terms.w), slices(terms.p), slices(terms.q)};
}

template <class Visit>
void ShortBatches::for_each_block(const Visit& visit) const {
  cpu::for_each_unit(blocks_, [&](int64_t worker, int64_t block) {
    visit(worker, nth_part(block, block_batches_, shape_.batches));
  });
}

template <class Visit>
void ShortBatches::for_each_tile(Range batches, const Visit& visit) const {
  const int64_t rows = batches.size() * shape_.length;
  const int64_t step = pass_tile / shape_.width;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    const int64_t first_row = (batches.begin * shape_.length) + first;
    const int64_t* numbers = numbers_ + first;
    TileBuffer<int64_t> own;
    if (!shares_index_) {
      call_.kernels<IndexKernels>().add_offsets(
          index_.dtype, advanced(index_.data, first_row * size_of(index_.dtype)), numbers, count,
          own.data());
      numbers = own.data();
    }
    // Only a block of one batch has several tiles, so `first` is also a position within the batch.
    visit(RowTile{{count, first, numbers}, first_row, batches.begin * shape_.segments});
  }
}

void ShortBatches::fold(const Fold& fold, const MutableTensorView& out_view) const {
  const TermColumns terms = slices(fold.terms);
  const SegmentColumns all{slices(fold.start), terms.p, slices(fold.factor),
                           output_slices(out_view),
                           fold.arg ? output_slices(*fold.arg) : Columns{}};
  const int64_t width = shape_.width;
  const int64_t room = ((block_batches_ * shape_.segments) + 1) * width;
  with_real_type(out_view.dtype, [&]<class Real>() {
    const RealKernels<Real>& kernels = kernels_;
    const auto values = call_.worker_buffers<Total<Real>>(room, blocks_.workers);
    const auto args = call_.worker_buffers<int64_t>(room, blocks_.workers);
    const auto counts = call_.worker_buffers<std::int32_t>(room, blocks_.workers);
    for_each_block([&](int64_t worker, Range batches) {
      const BlockTotals<Real> totals{fold.finish,
                                     shape_.length,
                                     width,
                                     batches.size() * shape_.segments * width,
                                     values[worker] + width,
                                     args[worker] + width,
                                     counts[worker] + width};
      totals.clear();
      for_each_tile(batches, [&](const RowTile& tile) {
        totals.count(tile.rows);
        if (!fold.terms.x) return;
        if (terms.formula == Formula::value && terms.x.size == bytes_of<Real>) {
          return totals.add(tile.rows, terms.formula, from(terms.x, tile.first_row).first);
        }
        TileBuffer<Real> own;
        if (terms.formula == Formula::value) {
          kernels.load(terms.x, tile.first_row, tile.rows.count * width, own.data());
        } else {
          kernels.map(tile.part_of(terms), {0, tile.rows.count}, tile.rows.segments,
                      {reinterpret_cast<std::byte*>(own.data()), width * bytes_of<Real>,
                       bytes_of<Real>, real_dtype(out_view.dtype)});
        }
        totals.add(tile.rows, terms.formula, own.data());
      });
      const int64_t first = batches.begin * shape_.segments;
      totals.store(kernels, {from(all.start, first), from(all.p, first), from(all.factor, first),
                             from(all.out, first), from(all.arg, first)});
    });
  });
}

void ShortBatches::map(const Terms& given, const MutableTensorView& out_view) const {
  const TermColumns terms = slices(given);
  const Columns out = output_slices(out_view);
  with_real_type(out_view.dtype, [&]<class Real>() {
    const RealKernels<Real>& kernels = kernels_;
    for_each_block([&](int64_t, Range batches) {
      for_each_tile(batches, [&](const RowTile& tile) {
        kernels.map(tile.part_of(terms), {0, tile.rows.count}, tile.rows.segments,
                    from(out, tile.first_row));
      });
    });
  });
}

void ShortBatches::spread(const TensorView& segments, const MutableTensorView& out_view) const {
  const Columns source = slices(segments);
  const Columns out = output_slices(out_view);
  for_each_block([&](int64_t, Range batches) {
    for_each_tile(batches, [&](const RowTile& tile) {
      kernels_.spread(from(source, tile.first_segment), out.stride, {0, tile.rows.count},
                      tile.rows.segments, from(out, tile.first_row), /*streaming=*/false);
    });
  });
}

void ShortBatches::place(const TensorView& values_view, const TensorView& arg_view,
                         const MutableTensorView& out_view) const {
  const Columns values = slices(values_view);
  const Columns args = slices(arg_view);
  const Columns out = output_slices(out_view);
  with_bits_type(out_view.dtype, [&]<class T>() {
    const int64_t room = ((block_batches_ * shape_.length) + 1) * shape_.width;
    const auto buffers = call_.worker_buffers<T>(room, blocks_.workers);
    for_each_block([&](int64_t worker, Range batches) {
      const Shape shape = shape_;
      const std::byte* value = from(values, batches.begin * shape.segments).first;
      const std::byte* arg = from(args, batches.begin * shape.segments).first;
      // The values that no row takes go to row -1, which spares a branch.
      T* rows = buffers[worker] + shape.width;
      const int64_t count = batches.size() * shape.length;
      std::fill_n(rows, count * shape.width, T{});
      with_width(shape.width, [&](auto width) {
        for (int64_t first = 0; first < count; first += shape.length) {
          for (int64_t segment = 0; segment < shape.segments; ++segment) {
            for (int64_t col = 0; col < width; ++col, value += sizeof(T), arg += sizeof(int64_t)) {
              const auto row = read<int64_t>(arg);
              const int64_t is_none = -static_cast<int64_t>((row < 0) | (row >= shape.length));
              rows[(in_block(first, row | is_none) * width) + col] = read<T>(value);
            }
          }
        }
      });
      std::memcpy(from(out, batches.begin * shape.length).first, rows,
                  static_cast<std::size_t>(count * out.stride));
    });
  });
}

}  // namespace tilewright::scatter::on_cpu
