#include <array>
#include <atomic>

#include "core/rows.h"
#include "cpu/call.h"
#include "ops/finite/cpu/kernels.h"
#include "ops/finite/finite.h"
#include "ops/finite/plan.h"

namespace tilewright::finite {
namespace {

/// Scans some elements, numbered in memory order, of a tensor that has gaps.
template <class T>
bool scan_strided(const Kernels& kernels, const TensorView& view, Range elements) {
  const int last = view.rank() - 1;
  const int64_t cols = view.shape[last];
  const int64_t stride = view.strides[last];
  const bool scan_in_place = stride == 1 && cols >= 8;

  std::array<T, 512> gathered;
  std::size_t held = 0;
  const auto scan = [&](const T* values, int64_t count) {
    return kernels.any_non_finite(view.dtype, values, count * bytes_of<T>, values);
  };
  const Rows rows(view, last);
  auto cursor = rows.from<T>(elements.begin / cols);
  int64_t col = elements.begin % cols;
  for (int64_t left = elements.size(); left > 0; col = 0) {
    const T* values = cursor.next() + (col * stride);
    const int64_t count = std::min(left, cols - col);
    left -= count;
    if (scan_in_place) {
      if (scan(values, count)) return true;
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      gathered[held++] = read<T>(values + (i * stride));
      if (held < gathered.size()) continue;
      if (scan(gathered.data(), std::ssize(gathered))) return true;
      held = 0;
    }
  }
  return held > 0 && scan(gathered.data(), static_cast<int64_t>(held));
}

bool scan(const Kernels& kernels, const TensorView& tensor, Range bytes, const void* next) {
  if (is_dense(tensor)) {
    return kernels.any_non_finite(tensor.dtype, advanced(tensor.data, bytes.begin), bytes.size(),
                                  next);
  }
  return with_bits_type(tensor.dtype, [&]<class T>() {
    return scan_strided<T>(kernels, in_memory_order(tensor),
                           {bytes.begin / bytes_of<T>, bytes.end / bytes_of<T>});
  });
}

}  // namespace

void run_on_cpu(std::span<const TensorView> tensors, const MutableTensorView& out,
                const Context& context) {
  const cpu::Call call(context);
  std::vector<int64_t> sizes;
  sizes.reserve(tensors.size());
  int64_t total = 0;
  for (const TensorView& tensor : tensors) {
    total += sizes.emplace_back(byte_count(is_dense(tensor) ? tensor : in_memory_order(tensor)));
  }

  const Kernels& kernels = call.kernels<Kernels>();
  const Plan plan(std::move(sizes), call.hardware(total));
  std::atomic<bool> found = false;
  cpu::parallel_for(plan.split().workers, [&](int64_t worker) {
    plan.for_each_step(worker, [&](std::size_t tensor, Range bytes) {
      const void* next = tensors[std::min(tensor + 1, tensors.size() - 1)].data;
      if (scan(kernels, tensors[tensor], bytes, next)) found.store(true, std::memory_order_relaxed);
      return !found.load(std::memory_order_relaxed);
    });
  });
  write(out.data, found ? 1.0F : 0.0F);
}

}  // namespace tilewright::finite
