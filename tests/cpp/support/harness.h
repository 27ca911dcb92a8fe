#pragma once

#include <gtest/gtest.h>

#include "core/reference.h"
#include "core/text.h"
#include "cpu/machine.h"
#include "support/tensor.h"
#include "tilewright/context.h"

namespace tilewright::test {

/// Runs once for each instruction set that this binary can run.
class KernelTest : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override { cpu::machine().isa = GetParam(); }
  void TearDown() override { cpu::machine() = saved_; }

 private:
  cpu::Machine saved_ = cpu::machine();
};

#define TILEWRIGHT_KERNEL_SUITE(Suite)                                          \
  using Suite = KernelTest;                                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(cpu::supported_isas()), \
                           [](const auto& set) { return std::string(name_of(set.param)); })

/// Calls `body` with seeds 0 to `count` - 1, and stops at the first that fails.
void for_each_seed(int count, const std::function<void(Random&)>& body);

/// Calls `body` on 1, 2 and 7 threads, which even tiny jobs then use. Tile sizes and streaming vary
/// too.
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
