// What every operator gets from the layers below it: checks, scratch memory and threads.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <thread>

#include "cpu/call.h"
#include "cpu/ceiling.h"
#include "cpu/sharing.h"
#include "support/harness.h"
#include "tilewright/error.h"
#include "tilewright/mhc.h"
#include "tilewright/scatter.h"
#include "tilewright/softmax.h"

namespace tilewright::test {
namespace {

TILEWRIGHT_CPU_SUITE(Runtime);

TEST(Checks, NameTheOperatorTheArgumentAndBothShapes) {
  const Tensor x(DType::bfloat16, {8, 4, 512});
  const Tensor h_res(DType::float32, {8, 4, 3});
  const Tensor h_out(DType::bfloat16, {8, 512});
  const Tensor h_post(DType::float32, {8, 4});
  EXPECT_EQ(message_of<ValueError>([&] { mhc_post(x, h_res, h_out, h_post, x); }),
            "mhc_post: h_res must have shape [8, 4, 4] to match x [8, 4, 512], got [8, 4, 3]");
}

bool streams(const MutableTensorView& out, cpu::Stores stores, const void* read = nullptr) {
  bool answer = false;
  cpu::Call::run({},
                 [&](const cpu::Call& call) { answer = call.should_stream(out, stores, {read}); });
  return answer;
}

alignas(4096) char pages[3][4096];

TEST_P(Runtime, StreamsUnlessReadsWouldMeetTheStores) {
  test_switches::machine().streaming_bytes = 0;
  const auto streams_at = [&](int out_at, const void* read) {
    return streams({pages[1] + out_at, DType::float32, {1024}}, cpu::Stores::row_by_row, read);
  };
  for (const bool stalls : {true, false}) {
    test_switches::machine().tuning.half_streamed_lines_stall_reads = stalls;
    EXPECT_TRUE(streams_at(16, pages[0] + 16));
    EXPECT_TRUE(streams_at(16, pages[0] + 32));
    EXPECT_TRUE(streams_at(64, pages[0]));  // whole lines
    EXPECT_TRUE(streams_at(528, pages[0] + 16));
    EXPECT_TRUE(streams_at(16, nullptr));
    EXPECT_EQ(streams_at(32, pages[0] + 16), !stalls);
    EXPECT_EQ(streams_at(16, pages[2] + 4080), !stalls);
    EXPECT_FALSE(streams_at(0, pages[1]));  // in place
  }
}

TEST_P(Runtime, StreamsOnlyRowsThatSuitTheKernelsStores) {
  using enum cpu::Stores;
  test_switches::machine().streaming_bytes = 64;
  const auto rows = [](int64_t length, int64_t stride) {
    return MutableTensorView(pages, DType::float32, {2, length}, {stride, 1});
  };
  EXPECT_FALSE(streams(rows(7, 7), row_by_row));  // too small
  EXPECT_TRUE(streams(rows(9, 9), row_by_row));
  EXPECT_FALSE(streams(rows(9, 10), row_by_row));
  EXPECT_TRUE(streams(rows(96, 96), whole_lines));
  EXPECT_FALSE(streams(rows(100, 100), whole_lines));
  EXPECT_TRUE(streams(rows(513, 528), rows_in_turn));
  EXPECT_FALSE(streams(rows(513, 516), rows_in_turn));
  EXPECT_FALSE(streams(rows(496, 496), rows_in_turn));
}

TEST(Checks, RefuseMalformedViews) {
  const Tensor good(DType::float32, {2, 3});
  const auto complaint = [&](const TensorView& y) {
    return message_of<ValueError>([&] { softmax_grad(good, y, good); });
  };
  const void* data = good.view().data;
  EXPECT_EQ(complaint({nullptr, DType::float32, {2, 3}}),
            "softmax_grad: y must have memory for its shape [2, 3], got a null pointer");
  EXPECT_EQ(complaint({data, DType::float32, {2, -3}}),
            "softmax_grad: y must have no negative size, got [2, -3]");
  EXPECT_EQ(complaint({data, DType::float32, {2, 3}, Dims{1}}),
            "softmax_grad: y must have a stride for each axis of [2, 3], got [1]");
  EXPECT_EQ(complaint({data, DType::float32, {2, 3}, {int64_t{1} << 62, 1}}),
            "softmax_grad: y must span fewer than 2^56 elements, got shape [2, 3] with strides "
            "[4611686018427387904, 1]");
  EXPECT_EQ(complaint({data, DType::float32, {2, 3}, Device{DeviceKind::cuda, 1}}),
            "softmax_grad: y must be on cpu like dy, got cuda:1");
  EXPECT_THROW((Dims{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
  EXPECT_THROW(set_num_threads(-1), ValueError);
}

/// Grants so many allocations, then fails.
class RationedMemory final : public std::pmr::memory_resource {
 public:
  explicit RationedMemory(int allocations) : left_(allocations) {}
  std::size_t outstanding() const { return outstanding_; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (left_-- == 0) throw std::bad_alloc();
    outstanding_ += bytes;
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }

  void do_deallocate(void* address, std::size_t bytes, std::size_t alignment) override {
    outstanding_ -= bytes;
    std::pmr::new_delete_resource()->deallocate(address, bytes, alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  int left_;
  std::size_t outstanding_ = 0;
};

TEST(Scratch, RunningOutLeavesTheOutputAloneAndLeaksNothing) {
  const Tensor src(DType::float32, {2, 2}, {1, 2, 3, 4});
  const Tensor index(DType::int64, {2}, {0, 0});
  const Tensor out(DType::float32, {1, 2}, {9, 9});
  int failures = 0;
  for (bool done = false; !done;) {
    RationedMemory memory(failures);
    try {
      scatter_mean(src, index, out, 0, {}, {.scratch = &memory});
      done = true;
    } catch (const std::bad_alloc&) {
      ++failures;
    }
    EXPECT_TRUE(identical(out.values(), done ? std::vector{2.0, 3.0} : std::vector{9.0, 9.0}));
    EXPECT_EQ(memory.outstanding(), 0);
  }
  EXPECT_GT(failures, 0);
}

TEST(Scratch, StridedRowsNeedNone) {
  RationedMemory none(0);
  const Tensor storage(DType::bfloat16, {2, 6, 3, 64}, std::vector(2304, 1.0));
  const TensorView heads_first = permuted(storage.view(), {0, 2, 1, 3});
  const Tensor delta(DType::float32, {2, 6, 3});
  softmax_grad_front(heads_first, heads_first, permuted(delta.view(), {0, 2, 1}), -1,
                     {.scratch = &none});
  EXPECT_TRUE(identical(delta.values(), std::vector(36, 64.0)));
}

TEST(Scratch, SoftmaxAlongAnotherAxisNeedsNone) {
  RationedMemory none(0);
  const Tensor dy(DType::float32, {5, 6, 3}, std::vector(90, 1.0));
  const Tensor y(DType::float32, {5, 6, 3}, std::vector(90, 0.0));
  const auto run = [&](auto arrange, int dim) {
    softmax_grad(arrange(dy.view()), arrange(y.view()), arrange(dy.view()), dim,
                 {.scratch = &none});
  };
  EXPECT_NO_THROW(run([](const MutableTensorView& view) { return view; }, 1));
  EXPECT_NO_THROW(run([](const MutableTensorView& view) { return narrowed(view, 2); }, 0));
  EXPECT_NO_THROW(run([](const MutableTensorView& view) { return permuted(view, {2, 0, 1}); }, 0));
}

TEST(Sharing, EachUnitRunsOnceInWholeGranules) {
  for_each_seed(100, [](Random& random) {
    const Split split(random.size(3000), random.between(1, 9));
    const int64_t granule = random.between(1, 20);
    std::vector<std::atomic<int>> visits(static_cast<std::size_t>(split.units));
    cpu::for_each_run(split, granule, [&](int64_t worker, Range units) {
      EXPECT_LT(worker, split.workers);
      bool ends_share = false;
      for (int64_t owner = 0; owner < split.workers; ++owner)
        ends_share |= split.share(owner).end == units.end;
      EXPECT_TRUE(ends_share || units.size() % granule == 0);
      for (int64_t unit = units.begin; unit < units.end; ++unit)
        ++visits.at(static_cast<std::size_t>(unit));
    });
    for (const std::atomic<int>& count : visits) ASSERT_EQ(count, 1);
  });
}

TEST(Sharing, OthersFinishTheShareOfAWorkerThatIsHeldUp) {
  const Split split(1000, 2);
  std::atomic<int64_t> left = split.units;
  int64_t by_the_slow_one = 0;
  cpu::for_each_run(split, 1, [&](int64_t worker, Range units) {
    left -= units.size();
    if (worker == 0) return;
    by_the_slow_one += units.size();
    while (left > 0) std::this_thread::yield();
  });
  EXPECT_LT(by_the_slow_one, split.share(1).size());
}

std::vector<double> thirds(const Context& context) {
  const Tensor src(DType::float32, {64, 5}, std::vector(320, 7.0));
  const Tensor count(DType::float32, {64}, std::vector(64, 3.0));
  scatter_mean_div(src, count, src, context);
  return src.values();
}

TEST_P(Runtime, TheCallersRoundingModeChangesNothingAndIsKept) {
  const std::vector<double> want = thirds({});
  Random random(0);
  std::fesetround(FE_DOWNWARD);
  for_each_schedule(random,
                    [&](const Context& context) { EXPECT_TRUE(identical(thirds(context), want)); });
  EXPECT_EQ(std::fegetround(), FE_DOWNWARD);
  std::fesetround(FE_TONEAREST);
}

TEST_P(Runtime, ManyThreadsMayCallAtOnce) {
  test_switches::machine().bytes_per_worker = 1;
  const std::vector<double> want = thirds({});
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int i = 0; i < 10; ++i) EXPECT_TRUE(identical(thirds({.threads = 3}), want));
    });
  }
}

TEST_P(Runtime, AForkedChildWorksAfterItsParentUsedThreads) {
  test_switches::machine().bytes_per_worker = 1;
  const std::vector<double> want = thirds({.threads = 3});
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(thirds({.threads = 3}) == want ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_P(Runtime, TheCeilingLoopsMoveEveryByte) {
  for_each_seed(20, [](Random& random) {
    std::vector<std::uint8_t> bytes(static_cast<std::size_t>(random.size(40000)));
    std::uint8_t parity = 0;
    for (std::uint8_t& byte : bytes)
      parity ^= byte = static_cast<std::uint8_t>(random.between(0, 255));
    for_each_schedule(random, [&](const Context& context) {
      std::vector<std::uint8_t> copy(bytes.size());
      cpu::Call::run(context, [&](const cpu::Call& call) {
        plain_copy(call, bytes.data(), copy.data(), std::ssize(bytes));
        EXPECT_EQ(plain_read(call, {bytes.data(), DType::uint8, {std::ssize(bytes)}}), parity);
      });
      EXPECT_EQ(copy, bytes);
    });
  });
}

}  // namespace
}  // namespace tilewright::test
