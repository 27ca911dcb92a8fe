// Carries out gradient_report, check_and_unscale and clip_to_norm on the CPU.
#include "ops/finite/gradients.h"

#include "core/layout.h"
#include "cpu/call.h"
#include "cpu/sharing.h"
#include "ops/finite/cpu/gradient_kernels.h"
#include "ops/finite/dense_list.h"
#include "ops/finite/scan_plan.h"

namespace tilewright::finite {

using namespace on_cpu;

namespace {

/// The chunks of a list, numbered through all its tensors.
class Chunks {
 public:
  Chunks(cpu::Call& call, const DenseList& list) : call_(call), runs_(list.runs()), first_{0} {
    for (const DenseList::Run& run : runs_) {
      first_.push_back(first_.back() + ceil_div(run.bytes, cpu_chunk_bytes));
    }
    counts_ = call.scratch().take<Counts>(size());
  }

  int64_t size() const { return first_.back(); }

  /// Calls `body(number, chunk)`, which returns the chunk's counts. The plan deals out small blocks
  /// of bytes, and the worker that has a chunk's first block takes the whole chunk.
  template <class Body>
  void for_each(Body body) {
    std::vector<int64_t> sizes;
    int64_t total = 0;
    for (const DenseList::Run& run : runs_) total += sizes.emplace_back(run.bytes);
    const Plan plan(std::move(sizes), call_.hardware(total));
    cpu::for_each_run(plan.split(), Plan::least_run, [&](int64_t /*worker*/, Range blocks) {
      plan.for_each_step(blocks, [&](std::size_t tensor, Range bytes) {
        const DenseList::Run& run = runs_[tensor];
        for (int64_t i = ceil_div(bytes.begin, cpu_chunk_bytes); i * cpu_chunk_bytes < bytes.end;
             ++i) {
          const Range part = nth_part(i, cpu_chunk_bytes, run.bytes);
          const int64_t number = first_[tensor] + i;
          const void* next = part.end < run.bytes
                                 ? advanced(run.data, part.end)
                                 : runs_[std::min(tensor + 1, runs_.size() - 1)].data;
          counts_[number] =
              body(number, Chunk{run.dtype, advanced(run.data, part.begin), part.size(), next});
        }
        return true;
      });
    });
  }

  void write_counts(const NonFiniteCounts& out) const {
    for (std::size_t tensor = 0; tensor < runs_.size(); ++tensor) {
      Counts total;
      for (int64_t number = first_[tensor]; number < first_[tensor + 1]; ++number) {
        total.nans += counts_[number].nans;
        total.infs += counts_[number].infs;
      }
      const int64_t offset = static_cast<int64_t>(tensor) * bytes_of<int64_t>;
      write(advanced(out.nan_count.data, offset * out.nan_count.strides[0]), total.nans);
      write(advanced(out.inf_count.data, offset * out.inf_count.strides[0]), total.infs);
    }
  }

 private:
  const cpu::Call& call_;
  std::span<const DenseList::Run> runs_;
  std::vector<int64_t> first_;  ///< The number of each tensor's first chunk, then the total.
  Counts* counts_;
};

}  // namespace

void run(cpu::Call& call, const ReportJob& job) {
  const GradientKernels& kernels = call.kernels<GradientKernels>();
  const DenseList list(call, job.tensors);
  Chunks chunks(call, list);
  auto* norms = call.scratch().take<double>(chunks.size());
  chunks.for_each([&](int64_t number, const Chunk& chunk) {
    Counts counts;
    norms[number] = kernels.measure(chunk, job.norm_type, counts);
    return counts;
  });
  chunks.write_counts(job.counts);

  // The norm of the list is the norm of its chunks' norms.
  Counts unused;
  write(job.norm.data,
        kernels.measure({DType::float64, norms, chunks.size() * bytes_of<double>, norms},
                        job.norm_type, unused));
}

void run(cpu::Call& call, const ScaleJob& job) {
  const Factor factor = job.counts != nullptr
                            ? unscaling(read<float>(job.scalar.data))
                            : clipping(read<double>(job.scalar.data), job.max_norm);
  if (job.counts == nullptr && factor.whole == 1) return;

  const GradientKernels& kernels = call.kernels<GradientKernels>();
  const DenseList list(call, job.tensors);
  Chunks chunks(call, list);
  chunks.for_each(
      [&](int64_t /*number*/, const Chunk& chunk) { return kernels.scale(chunk, factor); });
  if (job.counts != nullptr) chunks.write_counts(*job.counts);
}

}  // namespace tilewright::finite
