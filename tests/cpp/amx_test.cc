// When AMX is chosen, and how it shares the tiles with other libraries.
#include <cfenv>

#include "core/formats.h"
#include "cpu/amx_support.h"
#include "cpu/parallel.h"
#include "support/harness.h"
#include "tilewright/error.h"

#ifdef __x86_64__

#include "support/tile_probe.h"
#include "tilewright/mhc.h"

namespace tilewright::test {
namespace {

using cpu::Isa;

int requests = 0;

template <bool answer>
bool linux_answers() {
  ++requests;
  return answer;
}

// Every feature, and the state of AVX-512 and of the tiles.
constexpr cpu::AmxReport xeon{.features = ~0U, .saved_state = 0x600e7};

template <bool answer>
bool xeon_supports(Isa isa) {
  return isa != Isa::amx || cpu::can_use_amx(xeon, linux_answers<answer>);
}

TEST(AmxDetection, AsksLinuxOnlyIfTheCpuHasEverything) {
  requests = 0;
  for (const int bit : {22, 24}) {
    EXPECT_FALSE(
        cpu::can_use_amx({xeon.features & ~(1U << bit), xeon.saved_state}, linux_answers<true>));
  }
  for (const int bit : {17, 18}) {
    EXPECT_FALSE(
        cpu::can_use_amx({xeon.features, xeon.saved_state & ~(1U << bit)}, linux_answers<true>));
  }
  EXPECT_EQ(requests, 0);
  EXPECT_TRUE(cpu::can_use_amx(xeon, linux_answers<true>));
  EXPECT_EQ(requests, 1);
}

TEST(AmxDetection, IsTheDefaultUnlessLinuxRefuses) {
  EXPECT_EQ(cpu::widest_supported_isa(xeon_supports<true>), Isa::amx);
  EXPECT_EQ(cpu::widest_supported_isa(xeon_supports<false>), Isa::avx512_bf16);
  EXPECT_EQ(cpu::supported_isa_named("amx", "ISA", xeon_supports<true>), Isa::amx);
  EXPECT_EQ(
      message_of<ValueError>([] { cpu::supported_isa_named("amx", "ISA", xeon_supports<false>); }),
      "ISA must name an instruction set that this CPU has (baseline, avx2, avx512, "
      "avx512_bf16), got 'amx'");
}

TEST(AmxDetection, ForcingAnotherSetAsksForNothing) {
  requests = 0;
  EXPECT_EQ(cpu::supported_isa_named("avx512_bf16", "ISA", xeon_supports<true>), Isa::avx512_bf16);
  EXPECT_EQ(requests, 0);
}

TILEWRIGHT_AMX_SUITE(Tiles);

const TileProbe& probe() { return *cpu::amx_kernels<TileProbe>(Isa::amx); }

/// Tiles of shapes that we never use, which differ from thread to thread.
TileProbe::Configuration foreign_configuration(int64_t thread) {
  TileProbe::Configuration bytes{1};
  for (int tile = 0; tile < 3; ++tile) {
    bytes.at(16 + (2 * tile)) = 32;
    bytes.at(48 + tile) = static_cast<std::uint8_t>(thread + tile + 1);
  }
  return bytes;
}

TEST_P(Tiles, EachThreadKeepsItsConfiguration) {
  constexpr int threads = 3;
  test_switches::machine().bytes_per_worker = 1;
  Random random(0);
  const Tensor x = normal_tensor(DType::bfloat16, {96, 4, 32}, random);
  const Tensor weight = normal_tensor(DType::float32, {24, 128}, random);
  const Tensor scale = normal_tensor(DType::float32, {3}, random);
  const Tensor bias = normal_tensor(DType::float32, {24}, random);
  const Tensor projection(DType::float32, {96, 25});
  std::vector<std::vector<double>> results;
  for (const bool in_use : {true, false}) {
    const auto own = [&](int64_t worker) {
      return in_use ? foreign_configuration(worker) : TileProbe::Configuration{};
    };
    cpu::parallel_for(threads, [&](int64_t worker) { probe().configure(own(worker)); });
    mhc_coefficients(x, {weight, scale, bias}, {.projection = projection}, {},
                     {.threads = threads});
    cpu::parallel_for(threads,
                      [&](int64_t worker) { EXPECT_EQ(probe().configuration(), own(worker)); });
    results.push_back(projection.values());
  }
  EXPECT_TRUE(identical(results[0], results[1]));
}

/// The first sum of a product of tiles whose first row and column are `left` and `right`.
float dot(float sum, const std::vector<double>& left, const std::vector<double>& right) {
  TileProbe::Operands tiles{};
  tiles.sums[0][0] = sum;
  for (std::size_t k = 0; k < left.size(); ++k) {
    tiles.left[0][k] = static_cast<std::uint16_t>(formats::bfloat16.encode(left[k]));
    tiles.right[k / 2][k % 2] = static_cast<std::uint16_t>(formats::bfloat16.encode(right[k]));
  }
  probe().multiply(tiles);
  return tiles.sums[0][0];
}

// On a CPU with AMX this checks what the emulation, and the kernels, assume of the hardware.
TEST_P(Tiles, MultiplyAsIntelDescribes) {
  EXPECT_EQ(dot(1, {2, 3, 4}, {5, 6, 7}), 57);
  EXPECT_EQ(dot(0, {0x1p-127}, {0x1p100}), 0) << "a subnormal operand is zero";
  EXPECT_EQ(dot(0, {0x1p-100}, {0x1p-27}), 0) << "a subnormal sum is flushed";
  EXPECT_EQ(dot(0x1p-127F, {0x1p-100}, {0x1p-26}), 0x1p-126F) << "so is one that comes in";
  EXPECT_TRUE(std::isnan(dot(0, {INFINITY}, {0x1p-127})));
  EXPECT_EQ(dot(0x1p24F, {1, 1}, {1, 1}), 0x1p24F + 2) << "products are added up first";
  EXPECT_EQ(dot(0, {0x1p24, 1, 0, 1}, {1, 1, 1, 1}), 0x1p24F + 2) << "even and odd ones apart";

  std::fesetround(FE_UPWARD);
  const float tie = dot(0x1p24F, {1}, {1});
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(tie, 0x1p24F);
}

// The hardware faults, and the emulation aborts.
TEST_P(Tiles, RefuseWhatIsNotConfigured) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(probe().zero_last_tile(), "");
  EXPECT_DEATH((probe().configure(foreign_configuration(0)), probe().zero_last_tile()), "");
  EXPECT_DEATH(probe().configure(foreign_configuration(16)), "");
}

}  // namespace
}  // namespace tilewright::test

#endif
