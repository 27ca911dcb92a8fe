// The interface of the CPU kernels for the general passes, which scatter_engine.h describes. The
// kernels copy a tile of each operand into the L1 cache as `Real` (float32, float64 or int64), so
// that one loop serves every dtype and width.
#pragma once

#include "core/arithmetic.h"
#include "ops/scatter/scatter_formulas.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

inline constexpr int64_t pass_tile = 1024;

/// Some columns of one batch of a tensor.
struct Columns {
  std::byte* first;  ///< The first of these columns in slice 0; null for an absent operand.
  int64_t stride;    ///< Bytes from one slice to the next.
  int64_t size;
  DType dtype;
};

struct TermColumns {
  Formula formula;
  int64_t width;
  Columns x;
  Columns w;
  Columns p;
  Columns q;
};

template <class Real>
struct RealKernels {
  /// Converts one slice to `Real`. `values` must have room for a whole tile.
  void (*load)(const Columns& from, int64_t slice, int64_t width, Real* values);
  void (*store)(const Columns& to, int64_t slice, int64_t width, const Real* values);

  /// Reduces the terms at `positions` of the sorted index into one cell for each column. `rows`, of
  /// `length` entries, gives the row at each position; null means that positions are rows.
  void (*fold)(const TermColumns& terms, Combine combine, int64_t segment, const int64_t* rows,
               int64_t length, Range positions, Cell<Total<Real>>* cells);

  /// Writes the terms of up to one tile. `segments` holds each row's segment, or -1 if it has none.
  /// This is null for integers.
  void (*map)(const TermColumns& terms, Range rows, const int64_t* segments, const Columns& out);
};

struct PassKernels : RealKernels<float>, RealKernels<double>, RealKernels<int64_t> {
  void (*spread)(const Columns& from, int64_t bytes, Range rows, const int64_t* segments,
                 const Columns& out, bool streaming);
};

}  // namespace tilewright::scatter::on_cpu
