// The few passes that a back end offers, from which every scatter operator is put together. All
// their tensors are arranged by the grouping.
#pragma once

#include <memory>

#include "core/staging.h"
#include "ops/back_ends.h"
#include "ops/scatter/grouping.h"
#include "ops/scatter/scatter_formulas.h"

namespace tilewright::scatter {

using Optional = std::optional<TensorView>;

/// A formula and its operands: x and w with a slice for each row, p and q with one for each
/// segment.
struct Terms {
  Optional x = std::nullopt;  ///< Without it, a fold only counts.
  Formula formula = Formula::value;
  Optional w = std::nullopt;
  Optional p = std::nullopt;
  Optional q = std::nullopt;
};

struct Fold {
  Terms terms;
  Finish finish = {};
  Optional start = std::nullopt;  ///< It may be the output.
  Optional factor = std::nullopt;
  std::optional<MutableTensorView> arg = std::nullopt;
};

/// What kernels compute terms in, and what tables between passes hold.
constexpr DType real_dtype(DType dtype) {
  if (floats.contains(dtype)) return DType::float32;
  return dtype == DType::float64 ? dtype : DType::int64;
}

template <class Body>
decltype(auto) with_real_type(DType dtype, Body body) {
  switch (real_dtype(dtype)) {
    case DType::float32: return body.template operator()<float>();
    case DType::float64: return body.template operator()<double>();
    default: return body.template operator()<int64_t>();
  }
}

/// One call's work on one index, which it sorts at most once. The CPU's throws on a bad entry when
/// it is made; a GPU's skips that row, and leaves the error for a later call.
class Engine {
 public:
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  /// Computes a sum or mean with the kernels that are tuned for float32, float16 and bfloat16.
  virtual void sum(const TensorView& src, const MutableTensorView& out, bool mean,
                   const ScatterOptions& options) = 0;

  /// Computes any reduction that `sum` does not.
  virtual void fold(const Fold& fold, const MutableTensorView& out) = 0;

  // The next passes write every row. A row that belongs to no segment gets zeros.

  virtual void map(const Terms& terms, const MutableTensorView& out) = 0;
  virtual void spread(const TensorView& segments, const MutableTensorView& out) = 0;

  /// Each value goes to the row that `arg` names, if that exists.
  virtual void place(const TensorView& values, const TensorView& arg,
                     const MutableTensorView& out) = 0;

  virtual void write_plan(const MutableTensorView& plan) = 0;

  /// A fold into scratch memory. `rows` gives the shape, except along the scattered axis.
  TensorView table(const Fold& how, const TensorView& rows, DType dtype) {
    Dims shape = rows.shape;
    shape[grouping_.batch_axes] = grouping_.shape.segments;
    const MutableTensorView result(
        staging_.scratch().take<std::byte>(product(shape), size_of(dtype)), dtype, shape,
        rows.device);
    fold(how, result);
    return result;
  }

  /// A fold into scratch memory, in the dtype that the terms are computed in.
  TensorView table(const Fold& how) {
    const TensorView& x = how.terms.x.value();  // NOLINT(bugprone-unchecked-optional-access)
    return table(how, x, real_dtype(x.dtype));
  }

 protected:
  Engine(Staging& staging, const Grouping& grouping) : staging_(staging), grouping_(grouping) {}

  const Grouping& grouping() const { return grouping_; }

  // Kernels need the elements of a row side by side.
  TensorView input(const TensorView& view) { return staging_.input(view, grouping_.row_axes()); }
  MutableTensorView output(const MutableTensorView& view, bool keep = false) {
    return staging_.output(view, grouping_.row_axes(), keep);
  }

 private:
  Staging& staging_;
  const Grouping& grouping_;
};

// The call and the grouping must outlive the engine.
std::unique_ptr<Engine> make_engine(cpu::Call& call, const Grouping& grouping);
std::unique_ptr<Engine> make_engine(cuda::Call& call, const Grouping& grouping);

// The largest entry of an index, or -1. Both throw if it is `limit` or more; the GPU's waits.

int64_t find_largest(cpu::Call& call, const char* op, const char* name, const TensorView& index,
                     int64_t limit);
int64_t find_largest(cuda::Call& call, const char* op, const char* name, const TensorView& index,
                     int64_t limit);

}  // namespace tilewright::scatter
