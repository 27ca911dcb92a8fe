// The fixture that runs a test on each instruction set and GPU tier, and loops over dtypes and
// seeds.
#pragma once

#include <gtest/gtest.h>

#include <variant>

#include "core/reference.h"
#include "core/text.h"
#include "cpu/machine.h"
#include "cuda/plan.h"
#include "support/tensor.h"
#include "test_switches.h"
#include "tilewright/context.h"

namespace tilewright::test {

/// A CPU's instruction set, or a tier of the first GPU.
using Target = std::variant<cpu::Isa, cuda::Tier>;

/// Those that this binary can run, of the kinds wanted.
std::vector<Target> targets(bool on_cpu, std::initializer_list<cuda::Tier> tiers);
std::vector<Target> amx_targets();
std::string name_of(const ::testing::TestParamInfo<Target>& target);

inline bool on_gpu() { return device.kind == DeviceKind::cuda; }

/// Runs once for each target.
class KernelTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

 private:
  cpu::Machine saved_ = cpu::machine();
};

#define TILEWRIGHT_SUITE_ON(Suite, targets)             \
  using Suite = KernelTest;                             \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(targets), name_of)

#define TILEWRIGHT_SUITE(Suite, on_cpu, ...) \
  TILEWRIGHT_SUITE_ON(Suite, targets(on_cpu, {__VA_ARGS__}))
#define TILEWRIGHT_AMX_SUITE(Suite) TILEWRIGHT_SUITE_ON(Suite, amx_targets())
#define TILEWRIGHT_CPU_SUITE(Suite) TILEWRIGHT_SUITE(Suite, true)
#define TILEWRIGHT_KERNEL_SUITE(Suite, ...) \
  TILEWRIGHT_SUITE(Suite, true, cuda::Tier::portable __VA_OPT__(, ) __VA_ARGS__)
#define TILEWRIGHT_GPU_SUITE(Suite, ...) TILEWRIGHT_SUITE(Suite, false, __VA_ARGS__)

/// Calls `body` for each float dtype, on aligned tensors and on shifted ones.
void for_each_dtype_and_alignment(const std::function<void(Random&)>& body);

/// Calls `body` with seeds 0 to `count` - 1, and stops at the first that fails.
void for_each_seed(int count, const std::function<void(Random&)>& body);

/// Calls `body` on 1, 2 and 7 threads, which even tiny jobs then use. Tile sizes, streaming and
/// prefetching vary too. On a GPU it calls it twice.
void for_each_schedule(Random& random, const std::function<void(const Context&)>& body);

/// Equal with the same signs of zero, and NaN in the same places.
::testing::AssertionResult identical(const std::vector<double>& got,
                                     const std::vector<double>& want);

/// Within one rounding to `dtype` of a float32 sum, with NaN and Inf in the same places.
::testing::AssertionResult close(const std::vector<double>& got, const Array<Sum>& want,
                                 DType dtype);

/// On every schedule, `run` must give the same result in a poisoned output of random layout, close
/// to `want`, and write nothing else.
void expect_result(Random& random, DType dtype, const Dims& shape, const Array<Sum>& want,
                   const std::function<void(Tensor& out, const Context&)>& run);

template <class Failure, class Call>
std::string message_of(Call call) {
  try {
    call();
  } catch (const Failure& failure) {
    return failure.what();
  }
  return "nothing was thrown";
}

}  // namespace tilewright::test
