// The stand-in must fail a kernel that forgets any one step of Hopper's asynchronous protocol, and
// must add FP8 products as coarsely as the hardware.
#include "cuda/hopper.cuh"
#include "support/harness.h"

namespace tilewright::test {
namespace {

using namespace cuda;

TILEWRIGHT_GPU_SUITE(Asynchrony, Tier::hopper);

enum class Mistake : std::uint8_t {
  none,
  no_barrier_fence,
  no_proxy_fence,
  no_wait_for_the_stage,
  no_wgmma_fence,
  weights_set_after_the_fence,
  sums_set_after_the_fence,
  sums_set_in_flight,
  no_commit,
  no_wait,
  waits_for_too_few,
  releases_before_the_wait,
  releases_the_last_stage_early,
  reads_before_the_wait,
};

enum class Loader : std::uint8_t { copy_engine, stores };

constexpr uint32_t stages = 3;
constexpr uint32_t stage_bytes = 8 * 128;
constexpr uint32_t stage = stand_in::Block::first_address;
constexpr uint32_t full = stage + stage_bytes;
constexpr uint32_t empty = full + 8;

/// A warp fills one stage of 8 tokens three times, with the values 1, 2 and 3. A warpgroup
/// multiplies each by weights of the same value, starting afresh, and totals the products.
class Pipeline {
 public:
  static constexpr float right_total = 16 * (1 + 4 + 9);

  explicit Pipeline(Mistake mistake, Loader loader = Loader::copy_engine)
      : mistake_(mistake), loader_(loader) {
    for (uint32_t i = 0; i < tokens_.size(); ++i) tokens_[i] = pair_of(i / (stage_bytes / 4));
    const CUtensorMap map{reinterpret_cast<const uint8_t*>(tokens_.data()),
                          {128, 8 * stages, 1},
                          {128, 0},
                          {128, 8, 1},
                          true};
    map_ = read<TensorMap>(&map);
  }

  /// Returns each of the warpgroup's totals.
  std::vector<double> run() {
    stand_in::run({.blocks = {}, .threads = {160}, .shared_bytes = stage_bytes + 16}, [&] {
      if (threadIdx.x == 0) {
        mbarrier_init(full, 1);
        mbarrier_init(empty, 128);
        if (mistake_ != Mistake::no_barrier_fence) fence_barrier_init();
      }
      __syncthreads();
      if (threadIdx.x < 128) multiply();
      if (threadIdx.x == 128) load();
    });
    return totals_;
  }

 private:
  static uint32_t pair_of(uint32_t step) {
    const auto value = static_cast<float>(step + 1);
    return to_bfloat16_pair(value, value);
  }

  void load() const {
    for (uint32_t step = 0; step < stages; ++step) {
      mbarrier_wait(empty, (step % 2) ^ 1);
      if (loader_ == Loader::copy_engine) {
        mbarrier_arrive_expecting(full, stage_bytes);
        tma_load(stage, map_, 0, 8 * step, 0, full);
      } else {
        for (uint32_t at = 0; at < stage_bytes; at += 4) store_shared(stage + at, pair_of(step));
        if (mistake_ != Mistake::no_proxy_fence) stand_in::fence_async_proxy();
        mbarrier_arrive(full);
      }
    }
  }

  void multiply() {
    float sums[4] = {NAN, NAN, NAN, NAN};
    uint32_t a[4] = {};
    for (uint32_t step = 0; step < stages; ++step) {
      if (mistake_ != Mistake::no_wait_for_the_stage || step == 0) mbarrier_wait(full, step % 2);
      if (mistake_ != Mistake::weights_set_after_the_fence) std::ranges::fill(a, pair_of(step));
      if (mistake_ != Mistake::no_wgmma_fence || step == 0) wgmma_fence();
      if (mistake_ == Mistake::weights_set_after_the_fence) std::ranges::fill(a, pair_of(step));
      if (mistake_ == Mistake::sums_set_after_the_fence) sums[3] = 0;
      wgmma_bfloat16(sums, a, wgmma_descriptor(stage), /*accumulate=*/false);
      if (mistake_ != Mistake::no_commit) wgmma_commit();
      if (mistake_ == Mistake::sums_set_in_flight) sums[3] = 0;
      const bool early = mistake_ == Mistake::releases_before_the_wait ||
                         (mistake_ == Mistake::releases_the_last_stage_early && step == stages - 1);
      if (early) mbarrier_arrive(empty);
      if (mistake_ == Mistake::reads_before_the_wait) add_to_totals(sums);
      if (mistake_ == Mistake::waits_for_too_few) {
        wgmma_wait<1>();
      } else if (mistake_ != Mistake::no_wait) {
        wgmma_wait<0>();
      }
      if (!early) mbarrier_arrive(empty);
      if (mistake_ != Mistake::reads_before_the_wait) add_to_totals(sums);
    }
  }

  void add_to_totals(const float (&sums)[4]) {
    for (unsigned i = 0; i < 4; ++i) totals_[(4 * threadIdx.x) + i] += sums[i];
  }

  TensorMap map_{};
  Mistake mistake_;
  Loader loader_;
  std::array<uint32_t, stages * stage_bytes / 4> tokens_{};
  std::vector<double> totals_ = std::vector<double>(4 * 128);
};

std::vector<double> all(double total) { return std::vector(4 * 128, total); }

TEST_P(Asynchrony, ARightPipelinePasses) {
  for (const Loader loader : {Loader::copy_engine, Loader::stores}) {
    EXPECT_TRUE(identical(Pipeline(Mistake::none, loader).run(), all(Pipeline::right_total)));
  }
}

TEST_P(Asynchrony, SumsAreNanUntilTheWait) {
  EXPECT_TRUE(identical(Pipeline(Mistake::reads_before_the_wait).run(), all(NAN)));
}

TEST_P(Asynchrony, AWgmmaNeedsItsFence) {
  EXPECT_DEATH(Pipeline(Mistake::no_wgmma_fence).run(), "does not begin with wgmma_fence");
  EXPECT_DEATH(Pipeline(Mistake::weights_set_after_the_fence).run(), "after its wgmma_fence");
  EXPECT_DEATH(Pipeline(Mistake::sums_set_after_the_fence).run(), "after its wgmma_fence");
}

TEST_P(Asynchrony, AWgmmaLastsUntilTheWaitThatCoversIt) {
  for (const Mistake mistake : {Mistake::no_commit, Mistake::no_wait, Mistake::waits_for_too_few,
                                Mistake::releases_before_the_wait}) {
    for (const Loader loader : {Loader::copy_engine, Loader::stores}) {
      EXPECT_DEATH(Pipeline(mistake, loader).run(), "while a wgmma may still read it");
    }
  }
  EXPECT_DEATH(Pipeline(Mistake::releases_the_last_stage_early).run(), "a stage is released");
  EXPECT_DEATH(Pipeline(Mistake::sums_set_in_flight).run(), "before the wait that covers it");
}

TEST_P(Asynchrony, AWgmmaMustWaitForItsStage) {
  EXPECT_DEATH(Pipeline(Mistake::no_wait_for_the_stage).run(),
               "may not have landed|while a wgmma may still read it");
}

TEST_P(Asynchrony, OrdinaryStoresNeedAProxyFence) {
  EXPECT_DEATH(Pipeline(Mistake::no_proxy_fence, Loader::stores).run(), "no proxy fence");
  EXPECT_DEATH(Pipeline(Mistake::no_barrier_fence).run(), "no proxy fence");
}

/// Each of two stages has `batches` groups, which take their weights from one array. The last group
/// stays in flight while the next weights are written. Returns a sum over tokens of ones.
float overlapped_sum(int batches) {
  float result = 0;
  stand_in::run({.blocks = {}, .threads = {128}, .shared_bytes = stage_bytes + 8}, [&] {
    store_shared(stage + (8 * threadIdx.x), uint2{to_bfloat16_pair(1, 1), to_bfloat16_pair(1, 1)});
    if (threadIdx.x == 0) mbarrier_init(full, 1);
    stand_in::fence_async_proxy();
    __syncthreads();
    float sums[4] = {};
    uint32_t a[4];
    for (int i = 0; i < 2 * batches; ++i) {
      if (i % batches == 0) mbarrier_wait(full, 1);
      std::ranges::fill(a, to_bfloat16_pair(static_cast<float>(i), 0));
      wgmma_fence();
      wgmma_bfloat16(sums, a, wgmma_descriptor(stage));
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
    result = sums[0];
  });
  return result;
}

TEST_P(Asynchrony, WeightsStayInTheirRegistersUntilTheWait) {
  EXPECT_EQ(overlapped_sum(2), 8 * (0 + 1 + 2 + 3));
  EXPECT_DEATH(overlapped_sum(1), "overwrites the registers of a wgmma");
}

/// Returns `start` plus 32 products of `weight` and 1, from one FP8 wgmma.
float fp8_sum(float start, float weight, bool waits = true) {
  float result = 0;
  stand_in::run({.blocks = {}, .threads = {128}, .shared_bytes = stage_bytes}, [&] {
    const auto four_of = [](float value) { return to_e4m3_pair(value, value) * 0x10001; };
    store_shared(stage + (8 * threadIdx.x), uint2{four_of(1), four_of(1)});
    stand_in::fence_async_proxy();
    __syncthreads();
    float sums[4] = {start, start, start, start};
    const uint32_t a[4] = {four_of(weight), four_of(weight), four_of(weight), four_of(weight)};
    wgmma_fence();
    wgmma_e4m3(sums, a, wgmma_descriptor(stage));
    wgmma_commit();
    if (waits) wgmma_wait<0>();
    result = sums[0];
  });
  return result;
}

TEST_P(Asynchrony, AWarpMayNotEndWithAWgmmaInFlight) {
  EXPECT_DEATH(fp8_sum(0, 1, /*waits=*/false), "without committing and awaiting");
}

TEST_P(Asynchrony, Fp8SumsKeepFourteenBits) {
  EXPECT_EQ(fp8_sum(0, 0x1p-9F), 0x1p-4F);
  EXPECT_EQ(fp8_sum(8192, 1), 8192 + 32);
  EXPECT_EQ(fp8_sum(8192, 1.875F), 8192 + 32);  // Each product is truncated, towards zero.
  EXPECT_EQ(fp8_sum(8192, -1.875F), 8192 - 32);
  EXPECT_EQ(fp8_sum(16384, 1.875F), 16384);
  EXPECT_EQ(fp8_sum(16383, 1), 16383 + 32 - 1);  // So is a sum that grows by a bit.
  EXPECT_TRUE(std::isnan(fp8_sum(0, NAN)));
}

}  // namespace
}  // namespace tilewright::test
