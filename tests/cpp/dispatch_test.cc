// What `dispatch` does for every operator, shown on one that has no CUDA code.
#include "ops/dispatch.h"

#include <array>
#include <cfenv>

#include "support/harness.h"

namespace tilewright::test {
namespace {

/// Writes 0, 1, 2, ... into a float32 vector, and then calls `last_step`.
void count_up(const MutableTensorView& out, const std::function<void()>& last_step = [] {}) {
  dispatch("count_up", out.device, {}, [&](cpu::Call& call) {
    auto* values = static_cast<float*>(call.output(out, 1).data);
    for (int64_t i = 0; i < out.shape[0]; ++i) values[i] = static_cast<float>(i);
    last_step();
  });
}

class Dispatch : public ::testing::Test {
 protected:
  using Memory = std::array<float, 5>;
  static constexpr Memory untouched{9, 9, 9, 9, 9};

  MutableTensorView every_other(Device where = {}) {
    return {memory.data(), DType::float32, {3}, Dims{2}, where};
  }

  Memory memory = untouched;
};

TEST_F(Dispatch, RefusesADeviceThatLacksTheOperator) {
  EXPECT_EQ(message_of<DeviceError>([&] { count_up(every_other({DeviceKind::cuda, 1})); }),
            "count_up: not available on cuda:1, so its tensors must be on cpu");
  EXPECT_EQ(memory, untouched);
}

TEST_F(Dispatch, DeliversAStagedOutput) {
  count_up(every_other());
  EXPECT_EQ(memory, (Memory{0, 9, 1, 9, 2}));
}

TEST_F(Dispatch, DeliversNothingIfTheDriverThrows) {
  EXPECT_THROW(count_up(every_other(), [] { throw IndexError("late"); }), IndexError);
  EXPECT_EQ(memory, untouched);
}

TEST_F(Dispatch, RunsTheDriverInTheDefaultRoundingMode) {
  const volatile float one = 1;
  volatile float third = 0;
  std::fesetround(FE_DOWNWARD);
  count_up(every_other(), [&] { third = one / 3; });
  const volatile float callers_third = one / 3;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(third, 0x1.555556p-2F);
  EXPECT_EQ(callers_third, 0x1.555554p-2F);
}

}  // namespace
}  // namespace tilewright::test
