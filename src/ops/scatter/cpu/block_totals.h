// The running totals of a fold over one block of short batches (see short_batches.h).
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "ops/scatter/cpu/pass_kernels.h"

namespace tilewright::scatter::on_cpu {

/// A tile, with room for the vector that a kernel may write past its end.
template <class T>
using TileBuffer = std::array<T, pass_tile + 16>;

/// Calls `body(width)`, with a constant for the commonest width.
template <class Body>
void with_width(int64_t width, const Body& body) {
  width == 1 ? body(std::integral_constant<int64_t, 1>{}) : body(width);
}

/// Consecutive rows of a block.
struct NumberedRows {
  int64_t count;
  int64_t first;            ///< The first one's position within its batch.
  const int64_t* segments;  ///< Each one's, counted from the block's first, or -1 if it has none.
};

/// A block's part of the tensors that have a slice for each segment. None of them has gaps.
struct SegmentColumns {
  Columns start;
  Columns p;
  Columns factor;
  Columns out;
  Columns arg;
};

/// Each field of the block's `Cell`s has its own array, so that the loops over them are vectorised.
/// The arrays have a slice before their start, so that the rows of no segment need no test.
template <class Real>
struct BlockTotals {
  using Value = Total<Real>;

  Finish how;
  int64_t length;  ///< The rows of a batch.
  int64_t width;
  int64_t cells;
  Value* values;
  int64_t* args;
  std::int32_t* counts;

  void clear() const {
    const Cell<Value> empty = Cell<Value>::empty(how.combine);
    std::fill(values - width, values + cells, empty.value);
    if (keeps_args(how)) std::fill(args - width, args + cells, empty.arg);
    if (keeps_counts(how)) std::fill(counts - width, counts + cells, 0);
  }

  void count(const NumberedRows& rows) const {
    if (!keeps_counts(how)) return;
    each(rows, [](const BlockTotals& own, int64_t cell, int64_t, int64_t) { ++own.counts[cell]; });
  }

  /// `terms` holds a `Real` for each element of the rows, at any alignment.
  void add(const NumberedRows& rows, Formula formula, const void* terms) const {
    const auto term = [terms](int64_t i) -> Value {
      return read<Real>(static_cast<const Real*>(terms) + i);
    };
    if (how.combine == Combine::max) return keep_best<true>(rows, term);
    if (how.combine == Combine::min) return keep_best<false>(rows, term);
    if (how.combine == Combine::multiply) {
      return each(rows, [term](const BlockTotals& own, int64_t cell, int64_t i, int64_t) {
        own.values[cell] = times(own.values[cell], term(i));
      });
    }
    if (formula != Formula::excess) return sum(rows, term);
    sum(rows, [term](int64_t i) { return folded(Formula::excess, term(i)); });
  }

  /// Turns the totals into results, and stores them.
  void store(const RealKernels<Real>& kernels, const SegmentColumns& columns) const {
    for (int64_t first = 0; first < cells; first += pass_tile) {
      store_tile(kernels, columns, {first, std::min(first + pass_tile, cells)});
    }
  }

 private:
  static constexpr bool has_carries =
      !std::is_same_v<Real, float>;  // A double holds any sum of floats.

  static bool keeps_args(const Finish& how) {
    return how.ending == Ending::extreme || (has_carries && how.combine == Combine::add);
  }

  static bool keeps_counts(const Finish& how) {
    return how.ending == Ending::mean || how.ending == Ending::deviation ||
           how.ending == Ending::deviation_slope || how.ending == Ending::log_sum;
  }

  /// Calls `update(totals, cell, i, row)` with the positions of each term's cell and of the term,
  /// and that of its row within the batch. It works on copies, which no store can be thought to
  /// change.
  template <class Update>
  void each(const NumberedRows rows, const Update update) const {
    with_width(width, [own = *this, rows, update](auto columns) {
#pragma GCC unroll 4
      for (int64_t i = 0, row = rows.first; i < rows.count; ++i) {
        const int64_t slice = rows.segments[i] * columns;
        for (int64_t col = 0; col < columns; ++col)
          update(own, slice + col, (i * columns) + col, row);
        row = row + 1 < own.length ? row + 1 : 0;
      }
    });
  }

  template <class Term>
  void sum(const NumberedRows& rows, Term term) const {
    each(rows, [term](const BlockTotals& own, int64_t cell, int64_t i, int64_t) {
      if constexpr (has_carries) {
        Cell<Value> total{own.values[cell], own.args[cell]};
        total.add(term(i));
        own.values[cell] = total.value;
        own.args[cell] = total.arg;
      } else {
        own.values[cell] += term(i);
      }
    });
  }

  template <bool largest, class Term>
  void keep_best(const NumberedRows& rows, Term term) const {
    each(rows, [term](const BlockTotals& own, int64_t cell, int64_t i, int64_t row) {
      const Value challenger = term(i);
      const Cell<Value> holder{own.values[cell], own.args[cell]};
      // A mask chooses the winner, because a branch on random values is often mispredicted.
      const bool wins = (holder.arg < 0) | beats(largest, challenger, holder.value);
      const auto choose = [mask = -static_cast<int64_t>(wins)](int64_t winner, int64_t before) {
        return before ^ ((before ^ winner) & mask);
      };
      own.values[cell] = std::bit_cast<Value>(
          choose(std::bit_cast<int64_t>(challenger), std::bit_cast<int64_t>(holder.value)));
      own.args[cell] = choose(row, holder.arg);
    });
  }

  void store_tile(const RealKernels<Real>& kernels, const SegmentColumns& columns,
                  Range tile) const {
    const auto in_tile = [&](Columns all) {
      if (all.first != nullptr) all.first += tile.begin * all.size;
      return all;
    };
    const auto load = [&](const Columns& operand, TileBuffer<Real>& room) {
      kernels.load(in_tile(operand), 0, tile.size(), room.data());
    };
    TileBuffer<Real> start;
    TileBuffer<Real> p;
    TileBuffer<Real> factor;
    const bool has_start = columns.start.first != nullptr;
    if (has_start) load(columns.start, start);

    TileBuffer<Real> results;
    TileBuffer<int64_t> winners;
    const auto finish_all = [&](Finish known, bool starts) __attribute__((always_inline)) {
      const bool is_plain = known.ending == Ending::total || known.ending == Ending::mean ||
                            known.ending == Ending::extreme;
      if (!is_plain) {
        load(columns.p, p);
        load(columns.factor, factor);
      }
      for (int64_t cell = tile.begin; cell < tile.end; ++cell) {
        const auto i = static_cast<std::size_t>(cell - tile.begin);
        const Cell<Value> result =
            finish<Real>(known, {values[cell], keeps_args(known) ? args[cell] : 0},
                         {keeps_counts(known) ? counts[cell] : 0, starts, starts ? start[i] : 0,
                          is_plain ? 0 : p[i], is_plain ? 0 : factor[i]});
        results[i] = static_cast<Real>(result.value);
        // This turns -1 into `length` with no branch, since empty segments may come at random.
        if (known.ending == Ending::extreme)
          winners[i] = result.arg + ((result.arg >> 63) & (length + 1));
      }
    };
    // The commonest endings are passed as constants, so that their loops compile without branches.
    if (how.ending == Ending::total) {
      has_start ? finish_all({}, true) : finish_all({}, false);
    } else if (how.ending == Ending::mean) {
      finish_all({Combine::add, Ending::mean}, has_start);
    } else if (how.ending == Ending::product && !has_start) {
      finish_all({Combine::multiply, Ending::product}, false);
    } else if (how.ending == Ending::extreme && !has_start) {
      finish_all({how.combine, Ending::extreme}, false);
    } else if (how.ending == Ending::share && !has_start) {
      finish_all({Combine::add, Ending::share}, false);
    } else {
      finish_all(how, has_start);
    }
    kernels.store(in_tile(columns.out), 0, tile.size(), results.data());
    if (columns.arg.first == nullptr) return;
    std::memcpy(in_tile(columns.arg).first, winners.data(),
                static_cast<std::size_t>(tile.size()) * sizeof(int64_t));
  }
};

}  // namespace tilewright::scatter::on_cpu
