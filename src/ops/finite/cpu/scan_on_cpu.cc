// Carries out non_finite_check on the CPU.
#include <array>
#include <atomic>

#include "core/rows.h"
#include "cpu/call.h"
#include "cpu/sharing.h"
#include "ops/finite/cpu/scan.h"
#include "ops/finite/non_finite_check.h"
#include "ops/finite/scan_plan.h"

namespace tilewright::finite {

using namespace on_cpu;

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

bool scan_part(const Kernels& kernels, const ScanList& list, std::size_t tensor, Range bytes) {
  const ScanList::Entry& entry = list.entries()[tensor];
  if (!entry.has_gaps()) return scan_dense(kernels, list.entries(), tensor, bytes);
  return with_bits_type(entry.dtype, [&]<class T>() {
    return scan_strided<T>(kernels, list.view_of(entry),
                           {bytes.begin / bytes_of<T>, bytes.end / bytes_of<T>});
  });
}

}  // namespace

void run(cpu::Call& call, const ScanList& list, Progress done, const MutableTensorView& out) {
  std::vector<int64_t> sizes;
  sizes.reserve(list.entries().size() - done.tensors);
  int64_t total = 0;
  for (const ScanList::Entry& entry : list.entries().subspan(done.tensors))
    total += sizes.emplace_back(entry.bytes);

  const Kernels& kernels = call.kernels<Kernels>();
  const Plan plan(std::move(sizes), call.hardware(total));
  std::atomic<bool> found = done.found;
  cpu::for_each_run(plan.split(), Plan::least_run, [&](int64_t /*worker*/, Range blocks) {
    plan.for_each_step(blocks, [&](std::size_t tensor, Range bytes) {
      if (found.load(std::memory_order_relaxed)) return false;
      if (scan_part(kernels, list, done.tensors + tensor, bytes))
        found.store(true, std::memory_order_relaxed);
      return true;
    });
  });
  write(out.data, found ? 1.0F : 0.0F);
}

}  // namespace tilewright::finite
