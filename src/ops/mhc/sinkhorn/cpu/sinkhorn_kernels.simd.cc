// Sinkhorn's iterations and their backward pass on the CPU, with one token in each vector lane. A
// *step* divides each *line* of the matrix, a row or a column, by its sum plus eps.
#include "ops/mhc/sinkhorn/cpu/sinkhorn_kernels.h"

#include "cpu/simd/exponential.h"
#include "ops/mhc/sinkhorn/cpu/token_lanes.h"

namespace tilewright::mhc::on_cpu {
namespace {

using namespace simd;

template <class T>
void read_table(const Table& table, Range tokens, PerToken* values) {
  for (int64_t k = 0; k < table.count; ++k) values[k] = {};
  for (int64_t t = 0; table.present && t < tokens.size(); ++t) {
    const T* row = table.rows.at<T>(tokens.begin + t);
    for (int64_t at = 0; at < table.count; at += pack_size) {
      const int64_t count = min(pack_size, table.count - at);
      float floats[pack_size];
      store<Order::natural>(floats, load<Order::natural>(row + at, count));
      for (int64_t k = 0; k < count; ++k) values[at + k].of[t] = floats[k];
    }
  }
}

template <class T>
void write_table(const MutableTable& table, Range tokens, const PerToken* values) {
  for (int64_t t = 0; table.present && t < tokens.size(); ++t) {
    T* row = table.rows.at<T>(tokens.begin + t);
    for (int64_t at = 0; at < table.count; at += pack_size) {
      const int64_t count = min(pack_size, table.count - at);
      float floats[pack_size] = {};
      for (int64_t k = 0; k < count; ++k) floats[k] = values[at + k].of[t];
      store<Order::natural>(row + at, load<Order::natural>(floats), count);
    }
  }
}

enum class Lines : std::uint8_t { rows, columns };

/// Holds one matrix in each lane. If `fixed_n` is not 0, the entries can stay in registers.
template <int fixed_n>
class Matrices {
 public:
  Matrices(int64_t n, const PerToken* values, int64_t first) : n_(n) {
    for (int64_t k = 0; k < size() * size(); ++k) entries_[k] = get(values[k], first);
  }

  void write(PerToken* values, int64_t first) const {
    for (int64_t k = 0; k < size() * size(); ++k) put(values[k], first, entries_[k]);
  }

  /// A power of two for each lane, which leaves its entries far from overflow.
  F32 shrinking_factor() const {
    F32 top{};
    for (int64_t k = 0; k < size() * size(); ++k) top = max(top, max(entries_[k], -entries_[k]));
    return top > 0x1p64F ? splat(0x1p-64F) : splat(1);
  }

  void scale(F32 factor) {
    for (int64_t k = 0; k < size() * size(); ++k) entries_[k] *= factor;
  }

  void softmax() {
    for (int64_t row = 0; row < size(); ++row) {
      F32 top = at<Lines::rows>(row, 0);
      for_line<Lines::rows>(row, [&](F32 entry) { top = max(top, entry); });
      F32 sum{};
      for_line<Lines::rows>(row, [&](F32& entry) { sum += entry = exponential(entry - top); });
      for_line<Lines::rows>(row, [&](F32& entry) { entry /= sum; });
    }
  }

  /// Runs all the steps that follow the softmax. Each appends its divisors to `divisors`, unless
  /// that is null. Returns the end of the divisors.
  float* iterate(const MhcOptions& options, float* divisors) {
    for (int64_t k = 0; k < size() * size(); ++k) entries_[k] += options.eps;
    for (int iteration = 0; iteration < options.iters; ++iteration) {
      if (iteration > 0) normalise<Lines::rows>(options.eps, divisors);
      normalise<Lines::columns>(options.eps, divisors);
    }
    return divisors;
  }

  /// Reverses the last step, and carries `grad` back through it. Multiplying by the step's divisors
  /// recovers the matrix before it, so the matrices need not be stored.
  template <Lines lines>
  void undo(Matrices& grad, const float*& divisors) {
    for (int64_t line = size() - 1; line >= 0; --line) {
      divisors -= lanes;
      const F32 divisor = load_vector<F32>(divisors);
      const F32 along = dot<lines>(line, grad);
      const F32 inverse = 1 / divisor;
      grad.for_line<lines>(line, [&](F32& entry) { entry = (entry - along) * inverse; });
      for_line<lines>(line, [&](F32& entry) { entry *= divisor; });
    }
  }

  /// Carries `grad` back through the softmax, whose result this object must hold.
  void undo_softmax(Matrices& grad) {
    for (int64_t row = 0; row < size(); ++row) {
      const F32 along = dot<Lines::rows>(row, grad);
      for (int64_t k = 0; k < size(); ++k) {
        F32& entry = grad.at<Lines::rows>(row, k);
        entry = at<Lines::rows>(row, k) * (entry - along);
      }
    }
  }

 private:
  static constexpr int capacity = fixed_n > 0 ? fixed_n : max_streams;

  int64_t size() const { return fixed_n > 0 ? fixed_n : n_; }

  template <Lines lines>
  F32& at(int64_t line, int64_t k) {
    return entries_[lines == Lines::rows ? (line * size()) + k : (k * size()) + line];
  }

  template <Lines lines, class Visit>
  void for_line(int64_t line, Visit visit) {
    for (int64_t k = 0; k < size(); ++k) visit(at<lines>(line, k));
  }

  template <Lines lines>
  F32 dot(int64_t line, Matrices& other) {
    F32 sum{};
    for (int64_t k = 0; k < size(); ++k)
      sum = fma(at<lines>(line, k), other.at<lines>(line, k), sum);
    return sum;
  }

  template <Lines lines>
  void normalise(float eps, float*& divisors) {
    for (int64_t line = 0; line < size(); ++line) {
      F32 divisor = at<lines>(line, 0);
      for (int64_t k = 1; k < size(); ++k) divisor += at<lines>(line, k);
      divisor += eps;
      const F32 inverse = 1 / divisor;
      for_line<lines>(line, [&](F32& entry) { entry *= inverse; });
      if (divisors == nullptr) continue;
      store_vector(divisors, divisor);
      divisors += lanes;
    }
  }

  int64_t n_;
  F32 entries_[capacity * capacity];
};

template <int fixed_n>
[[gnu::flatten]] void sinkhorn_with(const SinkhornBlock& block, PerToken* values) {
  for (int64_t first = 0; first < block.tokens; first += lanes) {
    Matrices<fixed_n> matrices(block.streams, values, first);
    matrices.softmax();
    matrices.iterate(block.options, nullptr);
    matrices.write(values, first);
  }
}

void sinkhorn(const SinkhornBlock& block, PerToken* values) {
  block.streams == 4 ? sinkhorn_with<4>(block, values) : sinkhorn_with<0>(block, values);
}

void sinkhorn_backward(const SinkhornBlock& block, const PerToken* logits, PerToken* grad_values,
                       float* divisors) {
  for (int64_t first = 0; first < block.tokens; first += lanes) {
    Matrices<0> softmax(block.streams, logits, first);
    softmax.softmax();
    Matrices<0> matrices = softmax;
    const float* next = matrices.iterate(block.options, divisors);
    Matrices<0> grad(block.streams, grad_values, first);
    // Small divisors enlarge the gradient on its way back, so a huge one is scaled down first.
    const F32 factor = grad.shrinking_factor();
    grad.scale(factor);
    for (int iteration = block.options.iters - 1; iteration >= 0; --iteration) {
      matrices.undo<Lines::columns>(grad, next);
      if (iteration > 0) matrices.undo<Lines::rows>(grad, next);
    }
    softmax.undo_softmax(grad);
    grad.scale(1 / factor);
    grad.write(grad_values, first);
  }
}

constexpr SinkhornKernels sinkhorn_kernels{
    .read = TILEWRIGHT_BY_FLOAT_TYPE(read_table),
    .write = TILEWRIGHT_BY_FLOAT_TYPE(write_table),
    .sinkhorn = sinkhorn,
    .sinkhorn_backward = sinkhorn_backward,

};

}  // namespace
}  // namespace tilewright::mhc::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mhc::on_cpu::sinkhorn_kernels);
