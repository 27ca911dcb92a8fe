// The arithmetic of the general scatter passes, for the kernels of every back end.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define TILEWRIGHT_ANYWHERE __host__ __device__ __forceinline__
#else
#define TILEWRIGHT_ANYWHERE __attribute__((always_inline)) inline
#endif

namespace tilewright::scatter {

/// What a pass computes for an element, from x and w of its row, and p and q of its segment.
enum class Formula : std::uint8_t {
  value,
  excess,  ///< x - p, halved if `is_halved(p)`. A fold sums its squares.
  exponential,
  product,
  one_for_zero,
  is_zero,
  scaled_excess,  ///< The excess times q * |q|, which is the gradient of std.
  less_both,
  softmax_gradient,
  log_softmax_gradient,
  product_gradient,  ///< p is the product of the segment's nonzero values; q counts its zeros.
};

/// Whether x - p is taken at half its size, so that it cannot overflow. Halving a tiny x would lose
/// a bit, which matters only if p is tiny too.
template <class Real>
TILEWRIGHT_ANYWHERE auto is_halved(Real p) {
  return p > 1 || p < -1;
}

template <class Real>
TILEWRIGHT_ANYWHERE Real excess(Real x, Real p) {
  return is_halved(p) ? (x / 2) - (p / 2) : x - p;
}

/// Calls `body(f)`, where `f(x, w, p, q)` is the formula. An absent operand is 1. `Real`
/// may be a vector.
template <class Real, class Exp, class Body>
TILEWRIGHT_ANYWHERE void with_formula(Formula formula, Exp exp, Body body) {
  using R = Real;
  switch (formula) {
    case Formula::value: return;
    case Formula::excess: return body([](R x, R, R p, R) { return excess(x, p); });
    case Formula::exponential:  // a weight of zero silences the NaN of a segment that is all -Inf
      return body([=](R x, R, R p, R q) { return q == 0 ? R{} : exp(x - p) * q; });
    case Formula::product: return body([](R x, R w, R, R) { return x * w; });
    case Formula::one_for_zero: return body([](R x, R, R, R) { return x == 0 ? R{} + 1 : x; });
    case Formula::is_zero: return body([](R x, R, R, R) { return x == 0 ? R{} + 1 : R{}; });
    case Formula::scaled_excess:
      return body([](R x, R, R p, R q) { return excess(x, p) * q * (q < 0 ? -q : q); });
    case Formula::less_both: return body([](R x, R, R p, R q) { return x - p - q; });
    case Formula::softmax_gradient: return body([](R x, R w, R p, R) { return x * (w - p); });
    case Formula::log_softmax_gradient:
      return body([=](R x, R w, R p, R) { return w - (exp(x) * p); });
    case Formula::product_gradient:
      return body([](R x, R, R p, R q) { return q == 0 ? p / x : q == 1 && x == 0 ? p : R{}; });
  }
}

enum class Combine : std::uint8_t { add, multiply, min, max };

/// Terms are float, double or int64, and their totals double or int64.
template <class Real>
using Total = std::conditional_t<std::is_integral_v<Real>, std::int64_t, double>;

/// Integers wrap around.
template <class T>
TILEWRIGHT_ANYWHERE T plus(T a, T b) {
  if constexpr (std::is_integral_v<T>)
    return static_cast<T>(std::uint64_t(a) + std::uint64_t(b));
  else
    return a + b;
}

template <class T>
TILEWRIGHT_ANYWHERE T times(T a, T b) {
  if constexpr (std::is_integral_v<T>)
    return static_cast<T>(std::uint64_t(a) * std::uint64_t(b));
  else
    return a * b;
}

/// A fold squares each excess, and does so in the totals' type, where no float32 overflows.
template <class T>
TILEWRIGHT_ANYWHERE T folded(Formula formula, T term) {
  return formula == Formula::excess ? times(term, term) : term;
}

/// NaN beats any number. The test has no branches, so that the compiler can vectorise its loops.
template <class T>
TILEWRIGHT_ANYWHERE bool beats(bool largest, T challenger, T holder) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  return !(largest ? challenger <= holder : challenger >= holder) & (holder == holder);
}

/// The total of some of a segment's terms in one column.
template <class T>
struct alignas(16) Cell {
  T value;

  /// For `min` and `max`: the row that holds the value, or -1. For `add`: the carry, which says how
  /// many times 2^64 an integer sum has beyond `value`, or how many times 2^1024 a double has.
  std::int64_t arg;

  static TILEWRIGHT_ANYWHERE Cell empty(Combine combine) {
    return of(combine, static_cast<T>(combine == Combine::multiply ? 1 : 0), -1);
  }

  static TILEWRIGHT_ANYWHERE Cell of(Combine combine, T term, std::int64_t row) {
    return {term, combine == Combine::add ? 0 : row};
  }

  /// Adds a term. Whatever would overflow goes into the carry.
  TILEWRIGHT_ANYWHERE void add(T term) {
    T sum = plus(value, term);
    if constexpr (std::is_integral_v<T>) {
      if (((value ^ sum) & (term ^ sum)) < 0) arg += term < 0 ? -1 : 1;
    } else if (sum == HUGE_VAL || sum == -HUGE_VAL) {
      // The larger of the two is at least 2^1023, so taking 2^1024 from it is exact.
      const int sign = sum < 0 ? -1 : 1;
      const bool term_is_larger = term * sign > value * sign;
      const T reduced = (((term_is_larger ? term : value) / 2) - (sign * 0x1p1023)) * 2;
      sum = reduced + (term_is_larger ? value : term);
      arg += sign;
    }
    value = sum;
  }

  /// A sum with its carry, divided by a count below 2^56. Integers round down.
  TILEWRIGHT_ANYWHERE T over(std::int64_t count) const {
    if constexpr (std::is_integral_v<T>) {
      if (arg == 0) return (value / count) - (value % count < 0 ? 1 : 0);
      // Long division of the 128 bits. The quotient's upper word is dropped.
      const std::int64_t upper = (arg - (value < 0 ? 1 : 0)) % count;
      auto rest = static_cast<std::uint64_t>(upper < 0 ? upper + count : upper);
      std::uint64_t quotient = 0;
      for (int shift = 56; shift >= 0; shift -= 8) {
        rest = (rest << 8) | ((std::uint64_t(value) >> shift) & 0xff);
        quotient = (quotient << 8) | (rest / std::uint64_t(count));
        rest %= std::uint64_t(count);
      }
      return static_cast<T>(quotient);
    } else {
      const auto divisor = static_cast<double>(count);
      if (arg == 0) return value / divisor;
      return ((value * 0x1p-64) + (static_cast<double>(arg) * 0x1p960)) / divisor * 0x1p64;
    }
  }

  TILEWRIGHT_ANYWHERE void merge(Combine combine, const Cell& other) {
    const bool largest = combine == Combine::max;
    if (combine == Combine::add) {
      add(other.value);
      arg += other.arg;
    } else if (combine == Combine::multiply) {
      value = times(value, other.value);
    } else if (other.arg >= 0 &&
               (arg < 0 || (other.arg < arg ? !beats(largest, value, other.value)
                                            : beats(largest, other.value, value)))) {
      *this = other;
    }
  }
};

/// How `finish` turns a segment's total, and any starting value, into its result.
enum class Ending : std::uint8_t {
  total,
  mean,
  product,  ///< The product, times `factor`.
  extreme,
  deviation,
  deviation_slope,  ///< The q of `scaled_excess`: the slope's root, as the slope may overflow.
  log,
  log_sum,        ///< The log of the sum of exp(x - p), plus p.
  share,          ///< `factor` divided by the sum of exp(x - p).
  log_sum_slope,  ///< Like `share`, but 0 where all the terms are -Inf.
};

struct Finish {
  Combine combine = Combine::add;
  Ending ending = Ending::total;
  bool unbiased = false;
  double eps = 0;
};

template <class T>
struct SegmentValues {
  std::int64_t count;
  bool has_start;
  T start;
  T p;
  T factor;
};

/// Computes a segment's result. Its `arg` is the row that holds a min or max, and otherwise -1.
template <class Real, class T = Total<Real>>
TILEWRIGHT_ANYWHERE Cell<T> finish(const Finish& how, Cell<T> cell, const SegmentValues<T>& own) {
  const std::int64_t count = own.count > 0 ? own.count : 1;
  if constexpr (!std::is_same_v<Real, float>) {  // a double holds any sum of floats
    if (how.ending == Ending::mean || how.ending == Ending::total) {
      if (own.has_start) cell.add(own.start);
      if (how.ending == Ending::mean) return {cell.over(count), -1};
      return {cell.arg == 0 ? cell.value : cell.over(1), -1};
    }
    if (how.combine == Combine::add && cell.arg != 0) cell.value = cell.over(1);
  }
  const T sum = own.has_start ? plus(cell.value, own.start) : cell.value;
  if (how.ending == Ending::total) return {sum, -1};
  if (how.ending == Ending::product) {
    return {times(own.has_start ? times(cell.value, own.start) : cell.value, own.factor), -1};
  }
  if (how.ending == Ending::extreme) {
    const bool wins = cell.arg >= 0 && beats(how.combine == Combine::max, cell.value, own.start);
    return !own.has_start || wins ? cell : Cell<T>{own.start, -1};
  }
  if constexpr (std::is_integral_v<T>) {
    return {sum, -1};  // the other endings are for floats
  } else {
    if (how.ending == Ending::mean) return {sum / static_cast<double>(count), -1};
    if (how.ending == Ending::log) return {std::log(sum + how.eps), -1};
    if (how.ending == Ending::deviation || how.ending == Ending::deviation_slope) {
      const auto freedom = static_cast<double>(how.unbiased && count > 1 ? count - 1 : count);
      const double unit = is_halved(own.p) ? 2 : 1;
      const double squares = (cell.value * unit * unit) + (own.has_start ? own.start : 0);
      if (how.ending == Ending::deviation) return {std::sqrt(squares / freedom), -1};
      const double slope = squares == 0 ? 0 : unit * own.factor / std::sqrt(squares * freedom);
      return {std::copysign(std::sqrt(std::abs(slope)), slope), -1};
    }
    const double exponentials = cell.value + (own.has_start ? std::exp(own.start - own.p) : 0);
    if (how.ending == Ending::log_sum_slope && own.p == -HUGE_VAL) return {0, -1};
    if (how.ending != Ending::log_sum) return {own.factor / exponentials, -1};
    if (own.count == 0 || !std::isfinite(own.p)) return {own.p, -1};
    return {std::log(exponentials + how.eps) + own.p, -1};
  }
}

}  // namespace tilewright::scatter
