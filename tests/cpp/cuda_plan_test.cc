// The GPU plans, at sizes far beyond those that the kernels' tests can run.
#include "cuda/divisor.h"
#include "cuda/residency.h"
#include "ops/finite/cuda/scan_cuda_kernels.h"
#include "ops/finite/cuda/scan_cuda_plan.h"
#include "ops/mhc/post/cuda/post_cuda_plan.h"
#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_plan.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_plan.h"
#include "ops/mx/convert/cuda/convert_cuda_plan.h"
#include "ops/mx/experts/cuda/experts_cuda_plan.h"
#include "ops/mx/matmul/cuda/backward_plan.h"
#include "ops/scatter/cuda/scatter_cuda_plan.h"
#include "ops/softmax/cuda/softmax_cuda_kernels.h"
#include "ops/softmax/cuda/softmax_cuda_plan.h"
#include "support/harness.h"
#include "support/known_gpus.h"

namespace tilewright::test {
namespace {

cuda::Gpu any_gpu(Random& random) {
  const bool on_hopper = random.one_in(2);
  const auto any = static_cast<std::size_t>(random.between(0, std::ssize(known_gpus) - 1));
  cuda::Gpu gpu = on_hopper ? cuda::Gpu::h100() : known_gpus[any].gpu();
  gpu.set_multiprocessors(random.between(1, 200));
  gpu.tier = on_hopper ? cuda::Tier::hopper : cuda::Tier::portable;
  return gpu;
}

int64_t any_size(Random& random, int max_bits) {
  return std::max<int64_t>((int64_t{1} << random.between(0, max_bits)) * random.between(2, 4) / 4 +
                               random.between(-1, 1),
                           1);
}

void expect_launchable(const cuda::PlanSummary& summary, const cuda::Gpu& gpu) {
  for (const cuda::Launch& launch : summary.launches) {
    SCOPED_TRACE(text(launch));
    const int threads = launch.threads * launch.groups;
    EXPECT_TRUE(threads % cuda::warp_size == 0 && threads <= 1024);
    EXPECT_TRUE(launch.blocks >= 0 && launch.blocks <= INT32_MAX);
    EXPECT_LE(launch.shared_bytes, gpu.shared_memory);
    EXPECT_TRUE(launch.cluster <= cuda::max_cluster && launch.blocks % launch.cluster == 0);
    EXPECT_TRUE(gpu.tier == cuda::Tier::hopper || (launch.cluster == 1 && !launch.overlaps));
  }
}

TEST(CudaPlan, SoftmaxCoversEverySumAndLeavesNoTileEmpty) {
  for_each_seed(2000, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const int64_t length = any_size(random, 26);
    const int64_t sums = any_size(random, 33 - std::ilogb(length));
    const auto shape =
        random.one_in(2) ? softmax::Shape{sums, length, 1} : softmax::Shape{1, length, sums};
    const auto result = random.pick({softmax::Result::front, softmax::Result::gradient});
    const softmax::on_cuda::CudaPlan plan =
        softmax::on_cuda::make_cuda_plan(result, shape, random.float_dtype(), gpu);
    expect_launchable(plan.summary(result), gpu);

    const auto [along, across] = plan.along_rows ? std::pair{plan.tiles.threads, plan.tiles.groups}
                                                 : std::pair{plan.tiles.groups, plan.tiles.threads};
    EXPECT_EQ(plan.splits, ceil_div(length, int64_t{along} * plan.items * plan.pack));
    EXPECT_EQ(plan.tiles.blocks, ceil_div(sums, across) * plan.splits);
    EXPECT_LE(along * across, softmax::on_cuda::max_tile_threads);
    EXPECT_EQ(plan.is_one_pass(), plan.splits == plan.tiles.cluster);
  });
}

TEST(CudaPlan, FiniteTakesEveryTensorOnce) {
  for_each_seed(30, [](Random& random) {
    std::vector<int64_t> bytes(static_cast<std::size_t>(random.size(7000)));
    for (int64_t& size : bytes) size = any_size(random, 30);
    int64_t next = 0;
    for (const auto& [tensors, launch] : finite::on_cuda::make_cuda_plan(bytes).batches) {
      EXPECT_EQ(std::exchange(next, tensors.end), tensors.begin);
      expect_launchable({"", {}, {launch}}, any_gpu(random));
      EXPECT_LE(tensors.size(), finite::on_cuda::large_table);
    }
    EXPECT_EQ(next, std::ssize(bytes));
  });
}

mhc::PreShape any_layer(Random& random) {
  const int64_t width = any_size(random, 20);
  const int64_t n = random.between(1, mhc::max_streams);
  return {{any_size(random, std::min(26, 33 - std::ilogb(width))), n, width},
          random.one_in(4) ? n : n * (n + 2)};
}

TEST(CudaPlan, MhcPreSplitsRowsIntoWholeRoundsAndFillsTheGpu) {
  for_each_seed(2000, [](Random& random) {
    const mhc::PreShape shape = any_layer(random);
    const DType dtype = random.float_dtype();
    const mhc::on_cuda::CudaPrePlan plan = mhc::on_cuda::make_cuda_pre_plan(shape, dtype, true);
    expect_launchable(
        {.op = {},
         .notes = {},
         .launches = {plan.project, plan.coefficients, mhc::on_cuda::reduce_launch(shape, dtype)}},
        any_gpu(random));

    const int64_t step = mhc::on_cuda::step_vectors * cuda::vector_bytes / size_of(dtype);
    EXPECT_EQ(plan.split_width % (step << plan.round_shift), 0);
    EXPECT_LE(plan.split_width, 256 * step);
    EXPECT_EQ(plan.splits, ceil_div(shape.width, plan.split_width));
    EXPECT_EQ(plan.project.blocks, ceil_div(shape.tokens, mhc::on_cuda::project_tokens) *
                                       plan.splits *
                                       ceil_div(shape.mixes, mhc::on_cuda::project_mixes));
    EXPECT_GE(plan.project.blocks, std::min<int64_t>(ceil_div(shape.width, step), 64));

    // Alignment decides where the reduction runs, and must group no sum.
    const mhc::on_cuda::CudaPrePlan apart = mhc::on_cuda::make_cuda_pre_plan(shape, dtype, false);
    EXPECT_EQ(apart.token_blocks, 1);
    EXPECT_EQ(apart.split_width, plan.split_width);
    EXPECT_EQ(apart.round_shift, plan.round_shift);
    EXPECT_EQ(apart.coefficients.threads, plan.coefficients.threads);
  });
}

TEST(CudaPlan, MhcPreBackwardTakesEveryTokenWithLittleScratch) {
  for_each_seed(2000, [](Random& random) {
    const mhc::PreShape shape = any_layer(random);
    const mhc::on_cuda::CudaPreBackwardPlan plan = mhc::on_cuda::make_cuda_pre_backward_plan(shape);
    expect_launchable({.op = {}, .notes = {}, .launches = {plan.logits, plan.streams}},
                      any_gpu(random));
    EXPECT_EQ(plan.splits, ceil_div(shape.tokens, plan.split_tokens));
    EXPECT_EQ(plan.streams.blocks, plan.splits * shape.streams *
                                       ceil_div(shape.width, mhc::on_cuda::stream_gradient_cols));
    EXPECT_LE(plan.split_tokens, 8192);
    EXPECT_LE((plan.splits - 1) * shape.mixes * 3, shape.tokens);  // a third as many elements as x
  });
}

TEST(CudaPlan, TheOtherStreamingOperatorsFitEveryGpu) {
  for_each_seed(500, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const mhc::Shape layer = any_layer(random);
    const DType dtype = random.float_dtype();
    const bool aligned = random.one_in(2);
    const auto backward =
        mhc::on_cuda::make_cuda_post_backward_plan(layer, dtype, random.one_in(2), aligned);
    expect_launchable(mhc::on_cuda::make_cuda_post_plan(layer, dtype, aligned).summary(), gpu);
    expect_launchable(
        {"", {}, {backward.columns, backward.merge, mhc::on_cuda::per_matrix("", layer)}}, gpu);

    const int64_t rows = any_size(random, 20);
    const int64_t columns = any_size(random, 14);
    expect_launchable(mx::on_cuda::make_cuda_conversion_plan("", rows, columns).summary(), gpu);
    expect_launchable(scatter::on_cuda::make_cuda_div_plan(rows, columns, dtype, aligned).summary(),
                      gpu);
  });
}

TEST(CudaPlan, ScatterUsesAtomicsOnlyWhereAllowed) {
  for_each_seed(1000, [](Random& random) {
    const scatter::Shape shape{any_size(random, 3), any_size(random, 24), any_size(random, 8),
                               any_size(random, 22)};
    const bool deterministic = random.one_in(2);
    const scatter::on_cuda::CudaMeanPlan plan = scatter::on_cuda::make_cuda_mean_plan(
        shape, random.pick<int64_t>({1, shape.batches}), random.float_dtype(), deterministic);
    expect_launchable(plan.summary(), any_gpu(random));
    EXPECT_FALSE(plan.atomic && deterministic);
    EXPECT_EQ(plan.layout.tiles.value,
              ceil_div(shape.width, int64_t{plan.layout.lanes} * plan.pack));
  });
}

TEST(CudaPlan, MatmulFitsTheGpuAndGivesEveryPartOfKAStage) {
  for_each_seed(2000, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const mx::Shape shape{any_size(random, 20), any_size(random, 18), 32 * any_size(random, 11)};
    const auto terms = static_cast<int>(random.between(1, 3));
    const bool fast = terms == 1 && random.one_in(2);
    const mx::on_cuda::CudaMatmulPlan plan =
        mx::on_cuda::make_cuda_matmul_plan({.shape = shape, .terms = terms, .may_fold = fast}, gpu);
    expect_launchable(plan.summary(), gpu);
    const mx::on_cuda::HopperChoice* hopper = plan.choice.hopper();
    EXPECT_EQ(hopper != nullptr, gpu.tier == cuda::Tier::hopper);
    EXPECT_TRUE(fast || !plan.folded());
    EXPECT_TRUE(hopper == nullptr || !hopper->exact_shape().folded);
    EXPECT_FALSE(mx::on_cuda::make_cuda_matmul_plan({.shape = shape, .format = MXFormat::e4m3}, gpu)
                     .choice.hopper());
    EXPECT_TRUE(plan.choice.split_k() >= 1 && plan.choice.split_k() <= plan.choice.stages(shape.k));
    EXPECT_TRUE(plan.round_rows >= 1 && plan.round_rows <= shape.m);
  });
}

/// However the rows fall, their bands fit the list, and the worst way fills it.
void expect_room_for_any_groups(Random& random, const mx::on_cuda::Cut& cut, int64_t rows,
                                int64_t groups) {
  const auto bands_of = [&](int64_t size) { return ceil_div(size * cut.terms, cut.tile_tokens); };
  const int64_t mean = ceil_div(rows, groups);
  for (const int64_t size : {int64_t{1}, mean, any_size(random, 8)}) {
    const int64_t filled = std::min(rows / size, groups - 1);
    const int64_t bands = (filled * bands_of(size)) + bands_of(rows - (filled * size));
    EXPECT_LE(bands, cut.bands) << "groups of " << size;
    if (size == 1 && cut.terms == 1) {
      EXPECT_EQ(bands, cut.bands);
    }
  }
}

/// Blocks take one tile each, unless they are persistent and every multiprocessor has one.
void expect_covered(const mx::on_cuda::CudaGroupedProduct& product, int64_t matrices, int64_t n,
                    int64_t k, const cuda::Gpu& gpu) {
  const mx::on_cuda::TileChoice& choice = product.choice;
  const int64_t tiles = product.cut.bands * matrices * ceil_div(n, choice.rows());
  const bool is_persistent =
      choice.hopper() != nullptr && choice.split_k() == 1 && choice.hopper()->shape().k_groups == 1;
  EXPECT_EQ(choice.hopper() != nullptr, gpu.tier == cuda::Tier::hopper && k % 32 == 0);
  EXPECT_EQ(product.cut.tile_tokens, choice.tokens());
  EXPECT_EQ(product.launch.blocks,
            is_persistent ? std::min(tiles, gpu.multiprocessors) : tiles * choice.split_k());
  EXPECT_TRUE(choice.split_k() >= 1 && choice.split_k() <= choice.stages(k));
}

TEST(CudaPlan, GroupedProductsHaveRoomForAnyGroups) {
  for_each_seed(2000, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const mx::Shape shape{any_size(random, 22), any_size(random, 16), any_size(random, 16)};
    const int64_t groups = any_size(random, 12);
    const auto terms = static_cast<int>(random.between(1, 3));
    const mx::on_cuda::CudaGroupedPlan plan = mx::on_cuda::make_cuda_grouped_plan(
        {.shape = shape, .format = random.pick({MXFormat::e2m1, MXFormat::nvfp4}), .terms = terms},
        groups, gpu);
    expect_launchable({"", {}, {plan.pack, plan.product.launch, plan.combine}}, gpu);
    expect_covered(plan.product, 1, shape.n, shape.k, gpu);
    EXPECT_TRUE(plan.round_rows >= 1 &&
                plan.round_rows <= std::min(shape.m, mx::on_cuda::max_round_rows));
    EXPECT_EQ(plan.combine.blocks > 0, terms > 1 || plan.product.choice.parts() > 1);

    // Rows before the first group, and after the last, have bands too.
    expect_room_for_any_groups(random, plan.product.cut, plan.round_rows, groups + 2);
    expect_room_for_any_groups(random, mx::on_cuda::grouped_backward_cut(shape.m, groups), shape.m,
                               groups + 2);
  });
}

TEST(CudaPlan, ExpertsHaveRoomForAnyRoutingInBoundedMemory) {
  for_each_seed(2000, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const int64_t held = any_size(random, 12);
    const mx::ExpertsShape shape{
        any_size(random, 22), any_size(random, 5), any_size(random, 16),
        any_size(random, 16), {0, held},           held * any_size(random, 3)};
    const auto terms = static_cast<int>(random.between(1, 3));
    const mx::on_cuda::CudaExpertsPlan plan =
        mx::on_cuda::make_cuda_experts_plan("", {shape, terms}, gpu);
    expect_launchable({"",
                       {},
                       {plan.route, plan.gather, plan.gate_and_up.launch, plan.activate,
                        plan.down.launch, plan.mix, plan.differentiate}},
                      gpu);
    const bool on_hopper = plan.gate_and_up.choice.hopper() != nullptr;
    EXPECT_EQ(plan.fuses_activation, on_hopper && terms == 1);
    EXPECT_EQ(plan.gather.blocks > 0, on_hopper);
    expect_covered(plan.gate_and_up, on_hopper ? 1 : 2,
                   plan.fuses_activation ? 2 * round_up(shape.inner, 128) : shape.inner,
                   shape.width, gpu);
    expect_covered(plan.down, 1, shape.width, shape.inner, gpu);

    const int64_t rows = plan.round_tokens * shape.slots;
    EXPECT_TRUE(plan.round_tokens >= 1 && plan.round_tokens <= shape.tokens);
    EXPECT_LE(rows, mx::on_cuda::max_round_rows);
    const int64_t weight_bytes = 3 * held * ceil_div((shape.inner + 1) * (shape.width + 1), 2);
    EXPECT_LE(
        rows * terms * std::max((plan.fuses_activation ? 2 : 8) * shape.inner, 4 * shape.width),
        std::max(mx::on_cuda::round_bytes, weight_bytes));
    expect_room_for_any_groups(random, plan.gate_and_up.cut, rows, held);
    expect_room_for_any_groups(random, plan.down.cut, rows, held);
    expect_room_for_any_groups(random, plan.backward, rows, held);
  });
}

mx::on_cuda::CudaExpertsPlan gpt_oss_plan(int64_t tokens, int64_t experts, cuda::Tier tier) {
  cuda::Gpu gpu = cuda::Gpu::h100();
  gpu.tier = tier;
  return mx::on_cuda::make_cuda_experts_plan("", {{tokens, 4, 2880, 2880, {0, experts}, experts}},
                                             gpu);
}

TEST(CudaPlan, ALongPromptOfGptOssReadsItsWeightsInOneRound) {
  for (const int64_t experts : {32, 128}) {
    EXPECT_EQ(gpt_oss_plan(4096, experts, cuda::Tier::portable).round_tokens, 4096);
    const auto plan = gpt_oss_plan(8192, experts, cuda::Tier::hopper);
    EXPECT_EQ(plan.round_tokens, 8192);
    EXPECT_EQ(plan.gate_and_up.choice.tokens(), 256);
    EXPECT_EQ(plan.down.choice.tokens(), 256);
  }
}

// The gradient of a slot's token is two float32 rows, one through gate and one through up.
TEST(CudaPlan, TheBackwardRoundsOfWideExpertsKeepTheirSumsWithinTheWeights) {
  const mx::ExpertsShape shape{16384, 8, 7168, 2048, {0, 32}, 256};
  const auto plan = mx::on_cuda::make_cuda_experts_plan("", {.shape = shape, .is_backward = true},
                                                        cuda::Gpu::h100());
  const int64_t sum_bytes = plan.round_tokens * shape.slots * 2 * shape.width * 4;
  EXPECT_LE(sum_bytes, 3 * shape.held.size() * shape.inner * shape.width / 2);
}

// The launch must have room for every slot, though a small share of the experts expects few.
TEST(CudaPlan, AShareOfTheExpertsLaunchesFewSpareBlocksOnHopper) {
  cuda::Gpu gpu = cuda::Gpu::h100();
  gpu.tier = cuda::Tier::hopper;
  for (const int64_t tokens : {8, 64, 512}) {
    const auto plan =
        mx::on_cuda::make_cuda_experts_plan("", {{tokens, 8, 7168, 2048, {0, 4}, 256}}, gpu);
    EXPECT_LE(plan.gate_and_up.launch.blocks, 8 * gpu.multiprocessors) << tokens;
    EXPECT_LE(plan.down.launch.blocks, 8 * gpu.multiprocessors) << tokens;
  }
}

TEST(CudaPlan, FastFoldsWhereItGains) {
  cuda::Gpu gpu = cuda::Gpu::h100();
  gpu.tier = cuda::Tier::hopper;
  const auto folds = [&](const mx::Shape& shape) {
    return mx::on_cuda::make_cuda_matmul_plan({.shape = shape, .may_fold = true}, gpu).folded();
  };
  for (const int64_t m : {128, 256, 1024, 4096}) EXPECT_TRUE(folds({m, 8192, 8192})) << m;
  EXPECT_FALSE(folds({64, 8192, 8192}));
  EXPECT_FALSE(folds({128, 256, 256}));
}

mx::on_cuda::CudaBackwardPlan backward_plan(mx::on_cuda::BackwardWork work, int64_t m,
                                            const cuda::Gpu& gpu) {
  work.tile_tokens = mx::on_cuda::backward_tile_for(m).tokens;
  work.bands = ceil_div(m, work.tile_tokens);
  return mx::on_cuda::make_cuda_backward_plan("", work, gpu);
}

TEST(CudaPlan, BackwardFitsTheGpuInBoundedMemoryAndIgnoresAlignment) {
  for_each_seed(2000, [](Random& random) {
    const cuda::Gpu gpu = any_gpu(random);
    const int64_t m = any_size(random, 20);
    mx::on_cuda::BackwardWork work{.n = any_size(random, 18),
                                   .k = any_size(random, 16),
                                   .format = random.pick({MXFormat::e4m3, MXFormat::nvfp4}),
                                   .terms = static_cast<int>(random.between(1, 3))};
    const int parts = backward_plan(work, m, gpu).parts;
    work.grad_is_aligned = random.one_in(2);
    work.out_is_aligned = random.one_in(2);
    const mx::on_cuda::CudaBackwardPlan plan = backward_plan(work, m, gpu);
    const auto [split, multiply, add] = plan.launches(plan.round_bands);
    expect_launchable({"", {}, {split, multiply, add}}, gpu);

    EXPECT_EQ(plan.parts, parts);
    EXPECT_EQ(plan.parts, ceil_div(work.n, plan.part_stages * mx::on_cuda::BackwardTile::depth));
    EXPECT_LE(work.terms * plan.term_elements() * 2, mx::on_cuda::round_bytes);
    EXPECT_LE(plan.parts * plan.part_elements() * 4, mx::on_cuda::round_bytes);
  });
}

TEST(CudaPlan, BackwardFillsEveryGpuWithFewTokensAndRunsAloneWithMany) {
  for (const KnownGpu& known : known_gpus) {
    const cuda::Gpu gpu = known.gpu();
    for (const MXFormat format : mx::all_formats) {
      const mx::on_cuda::BackwardWork work{.n = 8192, .k = 8192, .format = format};
      for (const int64_t m : {1, 32, 128}) {
        const mx::on_cuda::CudaBackwardPlan plan = backward_plan(work, m, gpu);
        const int64_t room = gpu.multiprocessors * plan.resident(gpu);
        const int64_t blocks = plan.launches(1).multiply.blocks;
        EXPECT_GE(blocks * 4, round_up(blocks, room) * 3) << m << " tokens on " << known.name;
      }
      const auto [split, multiply, add] = backward_plan(work, 8192, gpu).launches(64);
      EXPECT_EQ(split.blocks + add.blocks, 0) << known.name;
    }
  }
}

TEST(CudaPlan, ResidencyKeepsToEachArchitecturesThreadsAndSharedMemory) {
  for (const KnownGpu& known : known_gpus) {
    for (const int threads : {128, 256, 1024}) {
      for (const int64_t shared_bytes : {0, 32 << 10, (33 << 10) - 1, 49 << 10, 99 << 10}) {
        const cuda::Launch launch{.threads = threads, .shared_bytes = shared_bytes};
        EXPECT_EQ(cuda::resident_blocks(known.gpu(), launch, 16), known.room_for(launch))
            << launch << " on " << known.name;
        EXPECT_EQ(cuda::resident_blocks(known.gpu(), launch, 1), 1);
      }
    }
  }
}

TEST(CudaPlan, FewTokensSplitKIntoOneWaveOfEveryGpuForEveryFormat) {
  for (const KnownGpu& known : known_gpus) {
    const cuda::Gpu gpu = known.gpu();
    for (const MXFormat format : mx::all_formats) {
      for (const int64_t m : {1, 16, 32, 64}) {
        const mx::on_cuda::PortableChoice choice =
            mx::on_cuda::choose_portable("", {format, 4096, 8192, m, m}, gpu);
        const int64_t room = gpu.multiprocessors * choice.resident(format, gpu);
        const int64_t blocks = choice.launch(4096 / choice.shape().rows()).blocks;
        EXPECT_TRUE(blocks <= room && blocks * 4 >= room * 3)
            << blocks << " blocks for " << m << " tokens on " << known.name;
      }
    }
  }
}

TEST(CudaPlan, OneTokenOfGptOssFillsAnH100InOneWave) {
  const cuda::Gpu gpu = cuda::Gpu::h100();
  for (const int64_t experts : {32, 128}) {
    const auto plan = gpt_oss_plan(1, experts, cuda::Tier::portable);
    for (const mx::on_cuda::CudaGroupedProduct& product : {plan.gate_and_up, plan.down}) {
      const int64_t room =
          gpu.multiprocessors * product.choice.portable()->resident(MXFormat::e2m1, gpu);
      EXPECT_EQ(product.cut.bands, 4);
      EXPECT_TRUE(product.launch.blocks <= room && product.launch.blocks >= room * 9 / 10);
    }
  }
}

TEST(CudaPlan, DivisorsAreExactUpTo63Bits) {
  for_each_seed(3000, [](Random& random) {
    const cuda::Divisor divisor(any_size(random, 56));
    const int64_t multiple =
        round_down(random.between(1, INT64_MAX >> random.between(0, 62)), divisor.value);
    for (const int64_t dividend : {multiple, std::max<int64_t>(multiple - 1, 0), INT64_MAX}) {
      const auto quotient = __uint128_t{divisor.multiplier} * dividend >> (63 + divisor.shift);
      EXPECT_EQ(static_cast<int64_t>(quotient), dividend / divisor.value);
    }
  });
}

}  // namespace
}  // namespace tilewright::test
