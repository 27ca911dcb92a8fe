// How calls treat streams, devices, contexts, graphs and failures, which the stand-in lets a test
// watch.
#include "driver.h"
#include "driver_contexts.h"
#include "ops/dispatch.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/scatter/scatter.h"
#include "support/harness.h"
#include "support/packed.h"
#include "tilewright/finite.h"
#include "tilewright/mhc.h"
#include "tilewright/softmax.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_GPU_SUITE(Behaviour, cuda::Tier::portable, cuda::Tier::hopper);

/// A run of all the stand-in's tests must launch every kernel that is compiled.
class Coverage final : public ::testing::Environment {
 public:
  Coverage() { GTEST_FLAG_SET(filter, everything); }

  void TearDown() override {
    if (GTEST_FLAG_GET(filter) != everything) return;
    for (const std::string& name : stand_in::kernels_never_launched()) {
      ADD_FAILURE() << "never launched: " << name;
    }
  }

 private:
  static constexpr const char* everything = "*/cuda_*";
};

/// Every operator in a chain, on shapes that need scratch memory and copies.
class Chain {
 public:
  void fill(int seed) {
    Random random(seed);
    for (Tensor* input : {&x_, &mixing_, &weight_})
      input->fill([&](int64_t) { return random.normal(); });
    index_.fill([&](int64_t) { return static_cast<double>(random.between(0, 3)); });
  }

  void run(const Context& context) {
    const TensorView row = permuted(x_.view(), {1});
    const MutableMXTensor packed{data_, scale_, MXFormat::e2m1};
    mhc_post(x_, mixing_, row, permuted(mixing_.view(), {0}), mixed_, context);
    run_layer(context);
    softmax_grad(mixed_, x_, mixed_, 0, context);
    softmax_grad_front(mixed_, x_, sums_, 1, context);
    scatter_mean(mixed_, index_, means_, 0, {}, context);
    scatter_mean_div(mixed_, sums_, mixed_, context);
    mx_quantize(mixed_, packed, ScaleRounding::floor, context);
    mx_dequantize(packed, mixed_, context);
    mx_matmul(means_, packed, permuted(product_.view(), {1, 0}), {}, context);
    non_finite_check(std::vector<TensorView>{product_, mixed_}, flag_, context);
  }

  std::vector<double> results() const {
    EXPECT_EQ(flag_.values()[0], 0);
    return product_.values();
  }

 private:
  void run_layer(const Context& context) {
    const TensorView bias = permuted(mixing_.view(), {0});
    const MhcParameters head{weight_, {bias.data, bias.dtype, {1}, bias.device}, bias};
    mhc_pre(x_, head, h_in_, {.projection = projection_}, {}, context);
    mhc_pre_backward({.x = mixed_, .h_in = h_in_}, x_, head, projection_,
                     {mixed_, std::nullopt, flag_, sums_}, {}, context);
  }

  Tensor weight_{DType::float32, {6, 6 * 64}};
  Tensor h_in_{DType::float32, {64}};
  Tensor projection_{DType::float32, {7}};
  Tensor x_{DType::float32, {6, 64}};
  Tensor mixing_{DType::float32, {6, 6}};
  Tensor index_{DType::int32, {6}};
  Tensor mixed_{DType::float32, {6, 64}};
  Tensor sums_{DType::float32, {6}};
  Tensor means_{DType::float32, {4, 64}};
  Tensor data_{DType::uint8, {6, 32}};
  Tensor scale_{DType::uint8, {6, 2}};
  Tensor product_{DType::float32, {6, 4}};
  Tensor flag_{DType::float32, {1}};
};

std::vector<double> results_for(int seed, const Context& context = {}) {
  Chain chain;
  chain.fill(seed);
  chain.run(context);
  return chain.results();
}

// The inputs are NaN and -1 during the capture, so the host cannot have looked at them.
TEST_P(Behaviour, AGraphReplaysOnNewInputs) {
  Chain chain;
  const stand_in::Work replay = stand_in::capture([&] { chain.run({}); });
  for (const int seed : {1, 2}) {
    chain.fill(seed);
    replay();
    EXPECT_TRUE(identical(chain.results(), results_for(seed)));
  }
}

TEST_P(Behaviour, WorkGoesToTheCallersStreamOnTheTensorsDevice) {
  const std::vector<double> want = results_for(0);
  device.index = 1;
  int handle = 0;
  if (test_switches::cuda_tier == cuda::Tier::hopper) {
    EXPECT_EQ(message_of<DeviceError>([] { results_for(0); }),
              "mhc_post: cuda:1 cannot be used: the hopper tier needs compute capability 9.0, and "
              "stand-in 8.6 has 8.6");
    return;
  }
  stand_in::streams_used.clear();
  EXPECT_TRUE(identical(results_for(0, {.stream = &handle}), want));
  EXPECT_EQ(stand_in::streams_used,
            (std::set{std::pair{1, reinterpret_cast<cudaStream_t>(&handle)}}));
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 0);

  device.index = 2;
  EXPECT_EQ(message_of<DeviceError>([] { results_for(0); }),
            "mhc_post: cuda:2 cannot be used: this machine has 2 GPUs");
}

TEST_P(Behaviour, EachGpuDefaultsToTheFastestTierThatItRuns) {
  test_switches::cuda_tier.reset();
  for (const int index : {0, 1, 0}) {
    device.index = index;
    results_for(0);
    EXPECT_EQ(cuda::gpu_for_calls("", index).tier,
              index == 0 ? cuda::Tier::hopper : cuda::Tier::portable);
  }
}

/// While this lives, the thread has this context, and no device has a primary one until it is used.
class OnlyContext {
 public:
  explicit OnlyContext(CUcontext context) {
    cudaSetDevice(0);
    stand_in::primary_contexts.clear();
    stand_in::current_context = context;
  }
  OnlyContext(const OnlyContext&) = delete;
  OnlyContext& operator=(const OnlyContext&) = delete;
  ~OnlyContext() { cudaSetDevice(0); }
};

TEST_P(Behaviour, AThreadWithoutAContextGetsOnlyThatOfTheTensorsDevice) {
  test_switches::cuda_tier.reset();
  const OnlyContext none(nullptr);
  device.index = 1;
  results_for(0);
  synchronize();
  EXPECT_EQ(stand_in::primary_contexts.size(), 1);
  EXPECT_GT(stand_in::primary_contexts.at(1).launches, 0);
}

TEST_P(Behaviour, WorkStaysInTheCallersContext) {
  const std::vector<double> want = results_for(0);
  CUctx_st own(0, stand_in::devices[0].multiProcessorCount);
  const OnlyContext current(&own);
  Chain chain;
  chain.fill(0);
  stand_in::capture([&] { chain.run({}); })();  // The context is set up during the capture.
  EXPECT_TRUE(identical(chain.results(), want));
  EXPECT_GT(own.launches, 0);
  EXPECT_EQ(stand_in::current_context, &own);
  EXPECT_TRUE(stand_in::primary_contexts.empty());
}

TEST_P(Behaviour, AContextOnAnotherDeviceComesBackEvenAfterAFailure) {
  CUctx_st own(1, 2);
  const OnlyContext current(&own);
  results_for(0);
  EXPECT_EQ(stand_in::current_context, &own);
  stand_in::launches_until_failure = 1;
  EXPECT_THROW(results_for(0), DeviceError);
  EXPECT_EQ(stand_in::current_context, &own);
  EXPECT_EQ(own.launches, 0);
  EXPECT_FALSE(stand_in::primary_contexts.contains(1));
}

// The stand-in refuses a cluster that is larger than its context.
TEST_P(Behaviour, PlansFitAGreenContextAndLeaveOthersTheWholeGpu) {
  Random random(0);
  const Packed b = random_packed(MXFormat::e2m1, {64}, 8192, random);
  const Tensor a = normal_tensor(DType::bfloat16, {1, 8192}, random);
  const Tensor y = normal_tensor(DType::float32, {1, 70'000}, random);
  const Tensor product(DType::float32, {1, 64});
  const Tensor gradient(DType::float32, {1, 70'000});
  CUctx_st green(0, 2);
  {
    const OnlyContext current(&green);
    mx_matmul(a, b.view, product);
    softmax_grad(y, y, gradient);
    const cuda::Gpu part = cuda::gpu_for_calls("", 0);
    EXPECT_EQ(std::tuple(part.multiprocessors, part.clusters[2], part.clusters[3]),
              std::tuple(2, 1, 0));
  }
  const cuda::Gpu whole = cuda::gpu_for_calls("", 0);
  EXPECT_EQ(std::tuple(whole.multiprocessors, whole.clusters[2], whole.clusters[8]),
            std::tuple(8, 4, 1));
}

TEST_P(Behaviour, AnErrorOutlivesItsContextAndTheNextAtThatAddressIsSetUpAnew) {
  const Tensor src(DType::float32, {1}, {1});
  const Tensor index(DType::int64, {1}, {5});
  const Tensor out(DType::float32, {1});
  std::optional<CUctx_st> own;
  for (int round = 0; round < 2; ++round) {
    {
      const OnlyContext current(&own.emplace(0, 8));
      scatter_mean(src, index, out);
      EXPECT_EQ(own->registered_memory.size(), 1);
    }
    own.reset();
    EXPECT_THROW(synchronize(), IndexError);
  }
}

TEST_P(Behaviour, SynchronizeWaitsForTheCurrentContextAndThePrimaryOne) {
  results_for(0);
  CUctx_st green(0, 2);
  const OnlyContext current(&green);
  synchronize();
  EXPECT_EQ(green.waits, 1);
  EXPECT_TRUE(stand_in::primary_contexts.empty());
  cudaSetDevice(0);
  stand_in::current_context = &green;
  synchronize();
  EXPECT_EQ(green.waits, 2);
  EXPECT_EQ(stand_in::primary_contexts.at(0).waits, 1);
  EXPECT_EQ(stand_in::current_context, &green);
}

TEST_P(Behaviour, ScratchIsKeptThroughASynchronisationUpToASixteenthOfTheMemory) {
  results_for(0);
  synchronize();
  stand_in::pool_growths = 0;
  results_for(0);
  EXPECT_EQ(stand_in::pool_growths, 0);

  const std::size_t limit = stand_in::devices[0].totalGlobalMem / 16;
  const std::size_t before = stand_in::pooled_bytes();
  {
    cuda::Stream stream("", 0, nullptr);
    stream.deallocate(stream.allocate(limit + 1), limit + 1);
  }
  const std::size_t peak = stand_in::pooled_bytes();
  synchronize();
  EXPECT_GT(peak, before);
  EXPECT_EQ(stand_in::pooled_bytes(), peak - 1);
}

TEST_P(Behaviour, ScratchComesFromTheCallersAllocator) {
  const std::vector<double> want = results_for(0);
  std::pmr::monotonic_buffer_resource arena;
  Chain chain;
  chain.fill(0);
  stand_in::peak_scratch_allocations = 0;
  chain.run({.scratch = &arena});
  EXPECT_EQ(stand_in::peak_scratch_allocations, 0);
  EXPECT_TRUE(identical(chain.results(), want));
  EXPECT_THROW(chain.run({.scratch = std::pmr::null_memory_resource()}), std::bad_alloc);
}

/// Leaves another device current, and a failure behind.
class UntidyMemory final : public std::pmr::monotonic_buffer_resource {
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    cudaSetDevice(1);
    cudaFuncSetAttribute(nullptr, cudaFuncAttributeMaxDynamicSharedMemorySize, INT32_MAX);
    return monotonic_buffer_resource::do_allocate(bytes, alignment);
  }
};

TEST_P(Behaviour, TheCallersAllocatorMayUseCuda) {
  const std::vector<double> want = results_for(0);
  UntidyMemory memory;
  stand_in::streams_used.clear();
  EXPECT_TRUE(identical(results_for(0, {.scratch = &memory}), want));
  EXPECT_EQ(stand_in::streams_used, (std::set{std::pair{0, cudaStream_t{}}}));
  EXPECT_EQ(stand_in::current_context, &stand_in::primary_contexts.at(0));
}

TEST_P(Behaviour, AnyLaunchMayFailAndTheNextCallWorks) {
  const std::vector<double> want = results_for(0);
  int failures = 0;
  for (; failures < 100; ++failures) {
    stand_in::launches_until_failure = failures + 1;
    const std::string message = message_of<DeviceError>([] { results_for(0); });
    if (std::exchange(stand_in::launches_until_failure, 0) > 0) break;
    EXPECT_TRUE(message.ends_with(" failed on cuda:0: unspecified launch failure")) << message;
    EXPECT_EQ(stand_in::scratch_allocations, 0);
    EXPECT_TRUE(identical(results_for(0), want));
  }
  EXPECT_GT(failures, 12);
}

TEST_P(Behaviour, TheNextScatterThrowsTheFirstPendingError) {
  const Tensor src(DType::float32, {2}, {1, 2});
  Tensor index(DType::int64, {2}, {0, -100});
  const Tensor out(DType::float32, {1});
  const stand_in::Work replay = stand_in::capture([&] { scatter_mean(src, index, out); });
  replay();
  index.set(1, 9);
  replay();
  index.set(1, 0);
  EXPECT_EQ(message_of<IndexError>([&] { scatter_mean(src, index, out); }),
            "scatter_mean: index[1] must be in [0, 1), got -100");
  EXPECT_EQ(out.values()[0], 1);
  scatter_mean(src, index, out);
  EXPECT_EQ(out.values()[0], 1.5);
}

/// Every operator that takes offsets or an index of experts, on two experts of 3 by 3.
class Routed {
 public:
  void send_rows_to(int expert) {
    offsets_.assign({0, expert == 0 ? 2.0 : 0.0, expert < 2 ? 2.0 : 3.0});
    index_.fill([&](int64_t) { return expert; });
  }

  static constexpr int operators = 4;

  void run(int op) const {
    const MXTensor b = packed_.view;
    const TensorView weight = narrowed(x_.view(), 1);
    if (op == 0) mx_grouped_matmul(x_, b, offsets_, out);
    if (op == 1) mx_grouped_matmul_backward(x_, b, offsets_, {.a = out.view()});
    if (op == 2) mx_experts(x_, index_, weight, {b, b, b}, out);
    if (op == 3) mx_experts_backward(x_, x_, index_, weight, {b, b, b}, {.x = out.view()});
  }

  Tensor out{DType::float32, {2, 3}};

 private:
  Random random_{0};
  Packed packed_ = random_packed(MXFormat::e2m1, {2, 3}, 3, random_);
  Tensor x_ = normal_tensor(DType::bfloat16, {2, 3}, random_);
  Tensor offsets_{DType::int32, {3}};
  Tensor index_{DType::int32, {2, 1}};
};

TEST_P(Behaviour, AGraphReplaysOnANewRouting) {
  for (int op = 0; op < Routed::operators; ++op) {
    Routed captured;
    const stand_in::Work replay = stand_in::capture([&] { captured.run(op); });
    for (const int expert : {0, 1}) {
      Routed direct;
      direct.send_rows_to(expert);
      direct.run(op);
      EXPECT_FALSE(identical(captured.out.values(), direct.out.values()));
      captured.send_rows_to(expert);
      replay();
      EXPECT_TRUE(identical(captured.out.values(), direct.out.values())) << op;
    }
  }
}

// The second block's activation is one that the FP8 route rounds to zero.
TEST_P(Behaviour, AGraphChoosesTheFastProductsRouteAtEachReplay) {
  constexpr int64_t rows = 65;
  Tensor a(DType::uint8, {rows, 64});
  Tensor a_scale(DType::uint8, {rows, 2});
  Tensor b(DType::uint8, {1, 32});
  Tensor b_scale(DType::uint8, {1, 2});
  const Tensor out(DType::float32, {rows, 1});
  const bool folds = test_switches::cuda_tier == cuda::Tier::hopper;
  if (folds) {  // The plan would not fold so small a product.
    using mx::on_cuda::hopper_tiles;
    const auto* tile = std::ranges::find_if(hopper_tiles, &mx::on_cuda::HopperTile::folded);
    test_switches::forced_tile = {static_cast<int>(tile - hopper_tiles.data()), 1};
  }
  const stand_in::Work replay = stand_in::capture([&] {
    mx_matmul(MXTensor{a, a_scale, MXFormat::e4m3}, {b, b_scale, MXFormat::e2m1}, out,
              {.precision = Precision::fast});
  });
  test_switches::forced_tile.reset();
  a.fill([](int64_t i) { return i % 64 == 32 ? 0x01 : 0x78; });
  a_scale.fill([](int64_t i) { return i % 2 == 0 ? 127 : 126; });
  b.fill([](int64_t i) { return i == 16 ? 0x02 : 0; });
  for (const bool far_apart : {false, true, false}) {
    b_scale.assign({far_apart ? 150.0 : 127.0, 127});
    replay();
    const bool is_exact = far_apart || !folds;
    EXPECT_TRUE(identical(out.values(), std::vector(rows, is_exact ? 0x1p-10 : 0)));
  }
}

TEST_P(Behaviour, TheNextCallThrowsForABadRouting) {
  Routed routed;
  routed.send_rows_to(2);
  for (int op = 0; op < Routed::operators; ++op) {
    EXPECT_NO_THROW(routed.run(op));
    EXPECT_THROW(routed.run(op), IndexError);
  }
}

TEST_P(Behaviour, OnlyAnOperatorWithCudaCodeReachesTheGpu) {
  static_assert(has_cuda);
  bool on_gpu = false;
  dispatch("both", device, {}, [&]<class Call>(Call&) { on_gpu = std::same_as<Call, cuda::Call>; });
  EXPECT_TRUE(on_gpu);
  EXPECT_EQ(
      message_of<DeviceError>([] { dispatch("one", device, {}, [](cpu::Call&) { FAIL(); }); }),
      "one: not available on cuda:0, so its tensors must be on cpu");
}

TEST_P(Behaviour, TheCeilingLoopReadsEveryVector) {
  for_each_seed(10, [](Random& random) {
    Tensor words(DType::uint32, {4 * random.size(9000)});
    std::uint32_t want = 0;
    words.fill([&](int64_t) {
      const auto word = static_cast<std::uint32_t>(random.between(0, UINT32_MAX));
      want ^= word;
      return word;
    });
    std::uint32_t parity = 0;
    cuda::Call::run("plain_read", device, {},
                    [&](const cuda::Call& call) { plain_read(call, words, &parity); });
    EXPECT_EQ(parity, want);
  });
}

}  // namespace
}  // namespace tilewright::test

int main(int argc, char** argv) {
  unsetenv("TILEWRIGHT_CUDA_TIER");  // Some tests check the default.
  ::testing::AddGlobalTestEnvironment(new tilewright::test::Coverage);
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
