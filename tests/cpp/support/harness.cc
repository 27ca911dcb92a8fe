// Implements harness.h, which runs a test on each instruction set and GPU tier.
#include "support/harness.h"

#include <optional>

#include "core/dtypes.h"
#include "cuda/devices.h"

namespace tilewright::test {

std::vector<Target> targets(bool on_cpu, std::initializer_list<cuda::Tier> tiers) {
  std::vector<Target> found;
  for (const cpu::Isa isa : cpu::supported_isas()) {
    if (on_cpu) found.emplace_back(isa);
  }
  const std::vector<cuda::Gpu>& gpus = cuda::installation().gpus;
  for (const cuda::Tier tier : tiers) {
    if (!gpus.empty() && gpus[0].can_run(tier)) found.emplace_back(tier);
  }
  return found;
}

std::vector<Target> amx_targets() {
  const cpu::Isa widest = cpu::widest_supported_isa();
  if (name_of(widest) != "amx") return {};
  return {widest};
}

std::string name_of(const ::testing::TestParamInfo<Target>& target) {
  if (const auto* isa = std::get_if<cpu::Isa>(&target.param)) return text(name_of(*isa));
  return text("cuda_", name_of(std::get<cuda::Tier>(target.param)));
}

void KernelTest::SetUp() {
  if (const auto* isa = std::get_if<cpu::Isa>(&GetParam())) {
    test_switches::machine().isa = *isa;
    // Whatever the host is, one set runs the kernels that use vdpbf16ps, and `amx` runs without.
    test_switches::machine().tuning.fast_bfloat16_dot = name_of(*isa) == "avx512_bf16";
  } else {
    test_switches::cuda_tier = std::get<cuda::Tier>(GetParam());
    device = {DeviceKind::cuda, 0};
  }
}

void KernelTest::TearDown() {
  test_switches::machine() = saved_;
  test_switches::cuda_tier.reset();
  device = {};
}

void for_each_dtype_and_alignment(const std::function<void(Random&)>& body) {
  Random random(0);
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const Layout layout : {Layout::aligned, Layout::shifted}) {
      SCOPED_TRACE(text(dtype, layout == Layout::shifted ? ", shifted" : ""));
      random.dtype = dtype;
      random.layout = layout;
      if (!::testing::Test::HasFailure()) body(random);
    }
  }
}

void for_each_seed(int count, const std::function<void(Random&)>& body) {
  for (int seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Random random(seed);
    body(random);
  }
}

void for_each_schedule(Random& random, const std::function<void(const Context&)>& body) {
  cpu::Machine& machine = test_switches::machine();
  machine.bytes_per_worker = 1;
  for (const int threads : {1, 2, 7}) {
    if (on_gpu() && threads > 2) break;
    machine.fast_memory = random.pick({160 << 10, 256 << 10, 2 << 20});
    machine.streaming_bytes = random.pick({0, 1 << 30});
    machine.tuning.prefetches_pages_in_turn = threads != 2;
    machine.tuning.half_streamed_lines_stall_reads = threads != 1;
    SCOPED_TRACE(text(threads, " threads"));
    body({.threads = threads});
  }
}

::testing::AssertionResult identical(const std::vector<double>& got,
                                     const std::vector<double>& want) {
  if (got.size() != want.size()) return ::testing::AssertionFailure() << "the sizes differ";
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(got[i]) && std::isnan(want[i])) continue;
    if (got[i] == want[i] && std::signbit(got[i]) == std::signbit(want[i])) continue;
    return ::testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << want[i];
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult close(const std::vector<double>& got, const Array<Sum>& want,
                                 DType dtype) {
  if (std::ssize(got) != want.size()) return ::testing::AssertionFailure() << "the sizes differ";
  const double sum_error = floats.contains(dtype) ? 0x1p-21 : 0x1p-44;
  for (int64_t i = 0; i < want.size(); ++i) {
    const double value = got[static_cast<std::size_t>(i)];
    const auto [exact, magnitude] = want[i];
    if (value == exact || (std::isnan(value) && std::isnan(exact))) continue;
    if (std::isfinite(exact) &&
        std::abs(value - exact) <= (sum_error * magnitude) + (last_place(dtype, exact) / 2)) {
      continue;
    }
    return ::testing::AssertionFailure() << "element " << i << " is " << value << ", not " << exact;
  }
  return ::testing::AssertionSuccess();
}

void expect_result(Random& random, DType dtype, const Dims& shape, const Array<Sum>& want,
                   const std::function<void(Tensor& out, const Context&)>& run) {
  SCOPED_TRACE(text("result ", dtype, ' ', shape));
  std::optional<std::vector<double>> first;
  for_each_schedule(random, [&](const Context& context) {
    Tensor out(dtype, shape, random, Tensor::Use::output);
    run(out, context);
    if (first) {
      EXPECT_TRUE(identical(out.values(), *first));
    } else {
      first = out.values();
      EXPECT_TRUE(close(*first, want, dtype));
    }
    EXPECT_TRUE(out.gaps_are_intact());
  });
}

}  // namespace tilewright::test
