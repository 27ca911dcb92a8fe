// Carries out gradient_report, check_and_unscale and clip_to_norm on a GPU.
#include "ops/finite/gradients.h"

#include "cuda/call.h"
#include "ops/finite/cuda/gradient_cuda_kernels.h"
#include "ops/finite/dense_list.h"

namespace tilewright::finite {

using namespace on_cuda;

namespace {

using Runs = std::span<const DenseList::Run>;

/// The arrays to which kernels add their counts. They are absent if no counts are wanted.
class Counters {
 public:
  Counters() = default;

  Counters(cuda::Call& call, const NonFiniteCounts& counts)
      : nans_(call.output(counts.nan_count, 1)), infs_(call.output(counts.inf_count, 1)) {}

  void clear(const cuda::Call& call) const {
    if (nans_.data == nullptr) return;
    call.zero(nans_.data, byte_count(nans_));
    call.zero(infs_.data, byte_count(infs_));
  }

  void serve(ChunkTable& table, int64_t first_tensor) const {
    if (nans_.data == nullptr) return;
    table.nans = static_cast<unsigned long long*>(nans_.data) + first_tensor;
    table.infs = static_cast<unsigned long long*>(infs_.data) + first_tensor;
  }

 private:
  MutableTensorView nans_;
  MutableTensorView infs_;
};

/// Calls `launch(table, chunks)` for each part of the list that one table holds.
template <class Launch>
void for_each_table(Runs runs, const Counters& counters, Launch launch) {
  for (int64_t batch = 0; batch < ceil_div(std::ssize(runs), small_table); ++batch) {
    const Range tensors = nth_part(batch, small_table, std::ssize(runs));
    ChunkTable table{{}, static_cast<int>(tensors.size()), nullptr, nullptr};
    counters.serve(table, tensors.begin);
    std::uint32_t chunks = 0;
    for (int slot = 0; slot < table.count; ++slot) {
      const DenseList::Run& run = runs[static_cast<std::size_t>(tensors.begin + slot)];
      table.entries[slot] = {static_cast<const char*>(run.data), chunks,
                             static_cast<std::uint16_t>(((run.bytes - 1) % block_chunk_bytes) + 1),
                             run.dtype};
      chunks += static_cast<std::uint32_t>(ceil_div(run.bytes, block_chunk_bytes));
    }
    table.entries[table.count].first_chunk = chunks;
    launch(table, int64_t{chunks});
  }
}

}  // namespace

void run(cuda::Call& call, const ReportJob& job) {
  const DenseList list(call, job.tensors);
  const Counters counters(call, job.counts);
  const MutableTensorView norm = call.output(job.norm, 0);

  // Each level holds the norms of the chunks of the level before. The last level is the result.
  int64_t chunks = 0;
  for (const DenseList::Run& run : list.runs()) chunks += ceil_div(run.bytes, block_chunk_bytes);
  std::vector<DenseList::Run> levels;
  for (int64_t count = chunks; count > 1;
       count = ceil_div(levels.back().bytes, block_chunk_bytes)) {
    levels.push_back(
        {call.scratch().take<double>(count), count * bytes_of<double>, DType::float64});
  }
  levels.push_back({norm.data, bytes_of<double>, DType::float64});

  const auto measure = [&](Runs runs, const Counters& wanted, const DenseList::Run& level) {
    auto* norms = static_cast<double*>(level.data);
    for_each_table(runs, wanted, [&](const ChunkTable& table, int64_t blocks) {
      call.launch({"measure", blocks, scan_threads}, measure_kernel(),
                  {table, job.norm_type, norms});
      norms += blocks;
    });
  };
  counters.clear(call);
  if (chunks == 0) call.zero(norm.data, bytes_of<double>);
  measure(list.runs(), counters, levels[0]);
  for (std::size_t i = 1; i < levels.size(); ++i) measure({&levels[i - 1], 1}, {}, levels[i]);
}

void run(cuda::Call& call, const ScaleJob& job) {
  const DenseList list(call, job.tensors);
  const TensorView scalar = call.input(job.scalar, 0);
  const Counters counters = job.counts == nullptr ? Counters() : Counters(call, *job.counts);
  counters.clear(call);
  for_each_table(list.runs(), counters, [&](const ChunkTable& table, int64_t blocks) {
    call.launch({"scale", blocks, scan_threads}, scale_kernel(),
                {table, scalar.data, job.max_norm});
  });
}

}  // namespace tilewright::finite
