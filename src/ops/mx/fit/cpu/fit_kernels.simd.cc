// The search for scales, and GPTQ. Each lane holds one row, so no step works across lanes.
//
// *Step* i rounds column order[i], whose weight is w[i] and whose error is e[i] = w[i] - q[i]. The
// loss |F e|^2 has one term for each step, and F is lower triangular, so term i involves no later
// step. It equals (F[i, i] * (target - q[i]))^2, with
//
//   target = w[i] + (the sum over j < i of F[i, j] * e[j]) / F[i, i]
//
// So each step rounds its target. These are GPTQ's choices, reached without inverting H. The part
// of the sum that comes from earlier blocks, the *carry*, is a matrix product, and most of the
// work.
#include "ops/mx/fit/cpu/fit_kernels.h"

#include "ops/mx/convert/cpu/narrow_floats.h"

namespace tilewright::mx::on_cpu {
namespace {

using namespace simd;

TILEWRIGHT_INLINE I32 magnitude_of(F32 value) { return as<I32>(value) & INT32_MAX; }

// ---- The scales to try

/// For e4m3 they span a whole binade, so that a block's largest magnitude lands anywhere from 7.5
/// to 3.75, and the other elements meet the grid in every possible way. The first is the usual one.
template <ScaleType type>
constexpr auto scale_offsets = [] {
  if constexpr (type == ScaleType::e4m3) {
    return std::array{0, -2, -1, 1, 2, 3, 4, 5};
  } else {
    return std::array{0, -1, 1};
  }
}();

/// The scale that lies `offset` codes above the usual one for a block with this largest magnitude.
template <MXFormat format>
TILEWRIGHT_INLINE Rounded scale_near(I32 largest, int offset) {
  constexpr FloatFormat element = describe(format).element;
  if constexpr (describe(format).scale == ScaleType::e4m3) {
    constexpr int smallest = std::bit_cast<int>(0x1p-9F);
    constexpr int one_code = float_one >> formats::e4m3.mantissa_bits;
    const I32 usual = magnitude_of(as<F32>(largest) * (1 / largest_value(element)));
    const I32 moved = min(usual, I32{} + float_infinity) + (offset * one_code);
    return round_to_narrow<formats::e4m3>(max(moved, I32{} + smallest));
  } else {
    const I32 usual = (largest >> float_mantissa_bits) - element.max_exponent();
    const I32 code = max(usual + offset, I32{} + 1);
    return {code, as<F32>(code << float_mantissa_bits)};
  }
}

// ---- One block

/// The part of F that links the steps of one block.
template <int64_t size>
struct Coupling {
  float diagonal[size];
  float pull[size][size];  ///< F[i, j] / F[i, i], for j < i.
};

/// One block of a vector of rows, in the order of the steps.
template <MXFormat format, bool has_feedback>
struct Block {
  static constexpr int64_t size = describe(format).block;

  F32 weight[size];
  F32 carry[size];  ///< Already divided by F[i, i].
  F32 error[size];
  I32 code[size];
  I32 scale_code;

  /// Chooses a scale, and fills in `error`, `code` and `scale_code`.
  void fit(const Coupling<size>& coupling) {
    // Without rounding, the targets are the values that would best make up for earlier blocks.
    I32 largest{};
    take_steps(coupling, [&](int64_t, F32 target) {
      largest = max(largest, magnitude_of(target));
      return target;
    });

    Rounded best = scale_near<format>(largest, 0);
    F32 least = splat(std::numeric_limits<float>::infinity());
    for (const int offset : scale_offsets<describe(format).scale>) {
      const Rounded scale = scale_near<format>(largest, offset);
      const F32 loss = round_under<false>(coupling, scale.value);
      const I32 is_better = loss < least;
      best = {is_better ? scale.code : best.code, is_better ? scale.value : best.value};
      least = min(loss, least);
    }
    scale_code = largest < float_infinity ? best.code : nan_byte(describe(format).scale);
    round_under<true>(coupling, best.value);
  }

 private:
  /// `round(step, target)` returns q. The result is the block's loss.
  template <class Round>
  TILEWRIGHT_INLINE F32 take_steps(const Coupling<size>& coupling, Round round) {
    F32 loss{};
    for (int64_t i = 0; i < size; ++i) {
      F32 target = weight[i];
      if constexpr (has_feedback) {
        target += carry[i];
        for (int64_t j = 0; j < i; ++j) target = fma(splat(coupling.pull[i][j]), error[j], target);
      }
      const F32 rounded = round(i, target);
      F32 miss = target - rounded;
      if constexpr (has_feedback) {
        error[i] = weight[i] - rounded;
        miss *= coupling.diagonal[i];
      }
      loss = fma(miss, miss, loss);
    }
    return loss;
  }

  template <bool keeps_codes>
  TILEWRIGHT_INLINE F32 round_under(const Coupling<size>& coupling, F32 scale) {
    constexpr FloatFormat element = describe(format).element;
    const F32 reciprocal = 1 / scale;
    return take_steps(coupling, [&](int64_t step, F32 target) {
      const I32 sign = as<I32>(target) & INT32_MIN;
      const Rounded nearest = round_to_narrow<element>(magnitude_of(target * reciprocal));
      if constexpr (keeps_codes) {
        code[step] = nearest.code | as<I32>(as<U32>(sign) >> (32 - element.bits()));
      }
      return as<F32>(as<I32>(nearest.value * scale) | sign);
    });
  }
};

// ---- One strip

template <MXFormat format, bool has_feedback>
class Strip {
 public:
  Strip(const FitOperands& operands, Range rows, float* errors)
      : operands_(operands), rows_(rows), errors_(errors) {}

  void fit() {
    for (int64_t first = 0; first < operands_.k; first += size) {
      load_weights(first);
      if constexpr (has_feedback) {
        load_coupling(first);
        sum_carries(first);
      }
      for (auto& block : blocks_) block.fit(coupling_);
      if constexpr (has_feedback) keep_errors(first);
      store_codes(first);
    }
  }

 private:
  static constexpr int64_t size = describe(format).block;

  int64_t column_of(int64_t step) const { return has_feedback ? operands_.order[step] : step; }

  /// The last row fills any lanes that the strip has left over.
  void load_weights(int64_t first) {
    float columns[size][pack_size];
    const int64_t start = round_down(column_of(first), size);
    for (int64_t row = 0; row < pack_size; ++row) {
      const float* from = operands_.weight.at<float>(min(rows_.begin + row, rows_.end - 1)) + start;
      TILEWRIGHT_UNROLL
      for (int64_t i = 0; i < size; ++i) columns[i][row] = load_vector<float>(from + i);
    }
    for (int64_t i = 0; i < size; ++i) {
      const Pack column = load<Order::natural>(columns[column_of(first + i) - start]);
      blocks_[0].weight[i] = column.low;
      blocks_[1].weight[i] = column.high;
    }
  }

  void load_coupling(int64_t first) {
    for (int64_t i = 0; i < size; ++i) {
      const float* row = operands_.factor.at<float>(first + i) + first;
      coupling_.diagonal[i] = load_vector<float>(row + i);
      const float reciprocal = 1 / coupling_.diagonal[i];
      for (int64_t j = 0; j < i; ++j)
        coupling_.pull[i][j] = load_vector<float>(row + j) * reciprocal;
    }
  }

  /// Multiplies the block's rows of F with the errors of all earlier steps.
  void sum_carries(int64_t first) {
    constexpr int64_t together = registers / 4;  // Their sums take half of the registers.
    for (int64_t step = 0; step < size; step += together) {
      const float* rows[together];
      for (int64_t i = 0; i < together; ++i) rows[i] = operands_.factor.at<float>(first + step + i);
      Pack sums[together] = {};
      for (int64_t j = 0; j < first; ++j) {
        const Pack error = load<Order::natural>(errors_ + (j * pack_size));
        TILEWRIGHT_UNROLL
        for (int64_t i = 0; i < together; ++i) {
          sums[i] = fma(splat_pack(load_vector<float>(rows[i] + j)), error, sums[i]);
        }
      }
      TILEWRIGHT_UNROLL
      for (int64_t i = 0; i < together; ++i) {
        const Pack carry = sums[i] * splat_pack(1 / coupling_.diagonal[step + i]);
        blocks_[0].carry[step + i] = carry.low;
        blocks_[1].carry[step + i] = carry.high;
      }
    }
  }

  void keep_errors(int64_t first) {
    for (int64_t i = 0; i < size; ++i) {
      store<Order::natural>(errors_ + ((first + i) * pack_size),
                            {blocks_[0].error[i], blocks_[1].error[i]});
    }
  }

  /// Puts the codes back in the order of the columns, and gathers them in 32-bit words.
  void store_codes(int64_t first) {
    constexpr int bits = describe(format).bits();
    constexpr int64_t per_word = 32 / bits;
    constexpr int64_t word_count = size / per_word;
    const int64_t start = round_down(column_of(first), size);
    U32 words[2][word_count] = {};
    for (int64_t i = 0; i < size; ++i) {
      const int64_t at = column_of(first + i) - start;
      for (int half = 0; half < 2; ++half) {
        words[half][at / per_word] |= as<U32>(blocks_[half].code[i]) << (at % per_word * bits);
      }
    }
    for (int64_t row = 0; row < rows_.size(); ++row) {
      const int64_t half = row / lanes;
      const int64_t lane = row % lanes;
      auto* data = operands_.data.at<std::uint8_t>(rows_.begin + row) + data_bytes(format, start);
      for (int64_t i = 0; i < word_count; ++i) store_vector(data + (4 * i), words[half][i][lane]);
      operands_.scale.at<std::uint8_t>(rows_.begin + row)[start / size] =
          static_cast<std::uint8_t>(blocks_[half].scale_code[lane]);
    }
  }

  const FitOperands& operands_;
  Range rows_;
  float* errors_;  ///< A pack for each step that has been taken.
  Coupling<size> coupling_{};
  Block<format, has_feedback> blocks_[2]{};  ///< For the low and the high half of the strip.
};

void fit_strip(const FitOperands& operands, Range rows, float* errors) {
  with_format(operands.format, [&]<MXFormat format>() {
    if (operands.order != nullptr) return Strip<format, true>(operands, rows, errors).fit();
    Strip<format, false>(operands, rows, errors).fit();
  });
}

constexpr FitKernels fit_kernels{.strip_rows = pack_size, .fit_strip = fit_strip};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::fit_kernels);
