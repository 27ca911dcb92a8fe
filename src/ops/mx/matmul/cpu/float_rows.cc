// Reads activations as float32, and decides how many bfloat16 terms they need.
#include "ops/mx/matmul/cpu/float_rows.h"

#include <array>
#include <atomic>
#include <bit>

#include "ops/mx/matmul/cpu/engine.h"

namespace tilewright::mx::on_cpu {

RowReader::RowReader(cpu::Call& call, const Activations& a, const int64_t* order)
    : widen_(call.kernels<RowKernels>().widen),
      dequantize_(call.kernels<DequantizeKernels>().dequantize),
      order_(order) {
  if (const auto* plain = std::get_if<TensorView>(&a)) {
    dtype_ = plain->dtype;
    plain_ = Rows(call.input(*plain, 1), plain->rank() - 1);
  } else {
    stored_.emplace(call, std::get<MXTensor>(a));
  }
}

int RowReader::terms() const {
  if (stored_) return describe(stored_->format()).has_tensor_scale ? 3 : 1;
  return dtype_ == DType::bfloat16 ? 1 : (dtype_ == DType::float16 ? 2 : 3);
}

std::optional<PairRows> RowReader::as_pairs() const {
  if (stored_ || dtype_ != DType::bfloat16 || order_ != nullptr) return std::nullopt;
  const auto* first = plain_.at<std::byte>(first_);
  const int64_t stride = plain_.offsets().stride();
  const bool is_aligned = (reinterpret_cast<std::intptr_t>(first) | stride) % bytes_of<Word> == 0;
  // At such a stride, the rows that an engine reads together would crowd the same cache sets.
  const bool crowds_the_cache = stride % 2048 == 0;
  if (!plain_.offsets().is_linear() || !is_aligned || crowds_the_cache) return std::nullopt;
  return PairRows{reinterpret_cast<const Word*>(first), stride / bytes_of<Word>};
}

void RowReader::read(int64_t row, Range cols, float* out) const {
  const int64_t source = order_ != nullptr ? order_[first_ + row] : first_ + row;
  if (stored_) {
    dequantize_({DType::float32, out, cols.size()}, stored_->at(source, cols.begin));
  } else {
    widen_({dtype_, plain_.at<std::byte>(source) + (cols.begin * size_of(dtype_)), cols.size()},
           out);
  }
}

int terms_of(const cpu::Call& call, const RowReader& a, int64_t rows, int64_t length,
             std::optional<float> least_factor) {
  const int terms = least_factor ? 3 : a.terms();
  const bool has_tiles = cpu::vector_isa(cpu::machine().isa) != cpu::machine().isa;
  if (terms < 3 || !has_tiles) return terms;

  // From 2^-103 up, even a float32's last bit is worth a normal number. A smaller value has bits
  // that AMX would flush to zero, so a call that holds one goes to the float32 engine.
  const auto smallest_safe =
      std::bit_cast<std::uint32_t>(0x1p-103F / std::min(least_factor.value_or(1), 1.0F));
  constexpr int64_t piece = 1024;
  std::atomic<bool> found = false;
  cpu::for_each_unit(
      Split(rows, call.hardware(rows * length * bytes_of<float>).workers),
      [&](int64_t, int64_t row) {
        std::array<float, piece> values;
        for (int64_t part = 0; part * piece < length; ++part) {
          const Range cols = nth_part(part, piece, length);
          a.read(row, cols, values.data());
          std::uint32_t tiny = 0;
          std::for_each_n(values.begin(), cols.size(), [&](float value) {
            const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(value) & INT32_MAX;
            tiny |= static_cast<std::uint32_t>(magnitude != 0 && magnitude < smallest_safe);
          });
          if (tiny != 0) found.store(true, std::memory_order_relaxed);
        }
      });
  return found ? too_small_for_terms : terms;
}

}  // namespace tilewright::mx::on_cpu
