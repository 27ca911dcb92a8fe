// The general passes. They copy a tile of each operand into the L1 cache, in the type that terms
// are computed in, so that one loop serves every dtype and width.
#pragma once

#include "core/arithmetic.h"
#include "ops/scatter/scatter_formulas.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

inline constexpr int64_t pass_tile = 1024;

/// Some columns of one batch of a tensor.
struct Columns {
  std::byte* first;  ///< In slice 0; null for an operand that is absent.
  int64_t stride;    ///< In bytes, like `size`.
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
  /// One slice, as `Real`. `values` has room for a tile.
  void (*load)(const Columns& from, int64_t slice, int64_t width, Real* values);
  void (*store)(const Columns& to, int64_t slice, int64_t width, const Real* values);

  /// Totals the rows at `positions` of `rows`, which has `length`; if that is null, those rows.
  void (*fold)(const TermColumns& terms, Combine combine, int64_t segment, const int64_t* rows,
               int64_t length, Range positions, Cell<Total<Real>>* cells);

  /// At most a tile. `segments` is that of each row, or -1. Not for integers.
  void (*map)(const TermColumns& terms, Range rows, const int64_t* segments, const Columns& out);
};

struct PassKernels : RealKernels<float>, RealKernels<double>, RealKernels<int64_t> {
  void (*spread)(const Columns& from, int64_t bytes, Range rows, const int64_t* segments,
                 const Columns& out, bool streaming);
};

}  // namespace tilewright::scatter::on_cpu
