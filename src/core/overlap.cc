// Decides whether strided views overlap. An element's address is a sum of strides times positions,
// so two addresses can be equal only if a linear equation has a solution in bounded integers. A
// depth-first search looks for one.
#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "core/layout.h"

namespace tilewright {
namespace {

/// The set of all sums of step * x, one term for each axis, with 0 <= x <= count.
class Lattice {
 public:
  void add_axis(int64_t step, int64_t count) {
    if (step != 0 && count > 0) terms_.push_back({std::abs(step), count});
  }

  /// Whether some sum lies in [low, high]. The answer is also true if the search gives up.
  bool may_hit(int64_t low, int64_t high) {
    merge_terms();
    int64_t budget = 1'000'000;
    return search(terms_.size(), low, high, budget);
  }

 private:
  struct Term {
    int64_t step;
    int64_t count;
    int64_t reach = 0;  // The largest sum of this term and the smaller ones.
    int64_t gcd = 0;    // A divisor of every such sum.
  };

  // Merges terms to shorten the search. If a step is a multiple of a smaller step, and the smaller
  // term's range fills the gaps between its multiples, the larger term only extends that range.
  void merge_terms() {
    std::ranges::sort(terms_, {}, &Term::step);
    std::vector<Term> merged;
    for (const Term& term : terms_) {
      const auto host = std::ranges::find_if(merged, [&](const Term& small) {
        return term.step % small.step == 0 && term.step / small.step <= small.count + 1;
      });
      if (host == merged.end()) {
        merged.push_back(term);
      } else {
        host->count += term.step / host->step * term.count;
      }
    }
    int64_t reach = 0;
    int64_t gcd = 0;
    for (Term& term : merged) {
      term.reach = reach += term.step * term.count;
      term.gcd = gcd = std::gcd(gcd, term.step);
    }
    terms_ = std::move(merged);
  }

  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis
  bool search(std::size_t terms, int64_t low, int64_t high, int64_t& budget) const {
    if (high < 0) return false;
    if (low <= 0 || --budget < 0) return true;
    if (terms == 0) return false;
    const Term& term = terms_[terms - 1];
    if (low > term.reach || round_down(high, term.gcd) < low) return false;
    const int64_t rest = term.reach - (term.step * term.count);
    const int64_t last = std::min(term.count, high / term.step);
    for (int64_t x = ceil_div(std::max<int64_t>(low - rest, 0), term.step); x <= last; ++x) {
      if (search(terms - 1, low - (x * term.step), high - (x * term.step), budget)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
};

/// The addresses of the lowest and the highest element.
struct Bounds {
  explicit Bounds(const TensorView& view)
      : size(size_of(view.dtype)), lowest(reinterpret_cast<std::intptr_t>(view.data)) {
    highest = lowest;
    for (int axis = 0; axis < view.rank(); ++axis) {
      const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size;
      (reach < 0 ? lowest : highest) += reach;
    }
  }

  int64_t size;
  int64_t lowest;
  int64_t highest;
};

}  // namespace

bool may_overlap(const TensorView& left, const TensorView& right) {
  if (element_count(left) == 0 || element_count(right) == 0) return false;
  const Bounds a(left);
  const Bounds b(right);
  if (a.highest + a.size <= b.lowest || b.highest + b.size <= a.lowest) return false;

  // Measure up from the lowest element of `left`, and down from the highest element of `right`. Two
  // elements overlap if their distances add up to the gap, give or take an element's size.
  Lattice distances;
  for (const TensorView* view : {&left, &right}) {
    for (int axis = 0; axis < view->rank(); ++axis) {
      if (view->shape[axis] == 1) continue;
      distances.add_axis(view->strides[axis] * size_of(view->dtype), view->shape[axis] - 1);
    }
  }
  const int64_t gap = b.highest - a.lowest;
  return distances.may_hit(gap - (a.size - 1), gap + (b.size - 1));
}

bool may_overlap_itself(const TensorView& view) {
  if (is_dense(view)) return false;

  // Two positions with one address first differ along some axis, by at least 1. Their differences
  // along the later axes, which may have either sign, must cancel that offset.
  const TensorView sorted = permuted(view, axes_by_stride(view.strides));
  for (int first = 0; first < sorted.rank(); ++first) {
    if (sorted.shape[first] == 1) continue;
    Lattice differences;
    differences.add_axis(sorted.strides[first], sorted.shape[first] - 2);
    int64_t target = -std::abs(sorted.strides[first]);
    for (int axis = first + 1; axis < sorted.rank(); ++axis) {
      differences.add_axis(sorted.strides[axis], 2 * (sorted.shape[axis] - 1));
      target += std::abs(sorted.strides[axis]) * (sorted.shape[axis] - 1);
    }
    if (target >= 0 && differences.may_hit(target, target)) return true;
  }
  return false;
}

}  // namespace tilewright
