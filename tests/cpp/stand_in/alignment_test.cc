// Tests that the stand-in refuses the misaligned accesses that a GPU would fault on.
#include "cuda_runtime.h"

#include "cuda/pack.cuh"
#include "support/harness.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_GPU_SUITE(StandInAlignment, cuda::Tier::portable);

template <class P>
void expect_faults() {
  alignas(cuda::vector_bytes) typename P::Element memory[2 * P::size] = {};
  const float values[P::size] = {};
  auto* misaligned = memory + (P::size / 2);
  EXPECT_DEATH(P::load(misaligned), "an access is misaligned");
  EXPECT_DEATH(P::load_once(misaligned), "an access is misaligned");
  EXPECT_DEATH(P::store(misaligned, values), "an access is misaligned");
}

TEST_P(StandInAlignment, AMisalignedVectorIsAFault) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  expect_faults<cuda::VectorPack<float>>();
  expect_faults<cuda::Pack<BFloat16, 4>>();
}

}  // namespace
}  // namespace tilewright::test
