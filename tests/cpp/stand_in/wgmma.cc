// Queues each warp's wgmmas, and completes them when wgmma.h says.
#include "wgmma.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <list>
#include <utility>

#include "async_proxy.h"
#include "wgmma_sums.h"

namespace stand_in {
namespace {

/// What an accumulator holds in flight: a NaN that no arithmetic gives.
constexpr std::uint32_t in_flight_bits = 0x7fa5a5a5;

/// The sums that wgmmas in flight are adding to.
struct Accumulators {
  std::array<float*, 32> of_lanes;
  std::vector<float> sums;  ///< As [token][row].
  int wgmmas = 0;
};

struct Product {
  WgmmaType type;
  std::array<OperandRow, 16> a;
  std::uint32_t b;
  bool accumulate;
  std::list<Accumulators>::iterator accumulators;
  unsigned group;

  // On a GPU, two wgmmas have their weights in the same registers if both of these are equal.
  const void* a_array;
  unsigned place_in_stage;
};

/// An array that a wgmma has used, and what it held at the last fence.
struct Registers {
  const void* address;
  std::vector<std::uint32_t> at_fence;
};

struct Lane {
  const Wgmma* issuing = nullptr;
  bool fenced = false;
  std::vector<Registers> registers;
};

struct Pipeline {
  std::array<Lane, 32> lanes;
  std::deque<Product> in_flight;
  std::list<Accumulators> accumulators;
  unsigned committed_groups = 0;
  unsigned stage = 0;
  unsigned issued_in_stage = 0;
  std::size_t arrived = 0;  ///< How many lanes are in `once_for_warp`.
};

std::map<const Warp*, Pipeline> pipelines;

/// Waits for the whole warp. The last lane to come calls `action` before any goes on.
template <class Action>
void once_for_warp(Pipeline& pipeline, Action action) {
  Barrier& barrier = current->warp->barrier;
  if (++pipeline.arrived == pipeline.lanes.size()) {
    pipeline.arrived = 0;
    action();
  }
  barrier.wait(barrier.arrive(32));
}

/// The array may have gone out of scope. Its copy is then never compared with anything.
[[gnu::no_sanitize_address]] void copy_at_fence(Registers& registers) {
  const auto* from = static_cast<const volatile std::uint32_t*>(registers.address);
  for (std::uint32_t& word : registers.at_fence) word = *from++;
}

/// A fence cannot know an array before its first wgmma, so this checks it from its second on.
void require_unchanged_since_fence(Lane& lane, std::span<const std::byte> array) {
  const auto known = std::ranges::find_if(lane.registers, [&](const Registers& registers) {
    return registers.address == array.data() && 4 * registers.at_fence.size() == array.size();
  });
  if (known == lane.registers.end()) {
    copy_at_fence(lane.registers.emplace_back(
        Registers{array.data(), std::vector<std::uint32_t>(array.size() / 4)}));
  } else if (std::memcmp(known->at_fence.data(), array.data(), array.size()) != 0) {
    fault("a wgmma's registers were written after its wgmma_fence");
  }
}

/// Calls `visit(a lane's register, its sum)`. A lane has two rows, 8 apart, of two tokens in
/// each 8.
template <class Visit>
void for_each_sum(Accumulators& accumulators, Visit visit) {
  for (std::size_t lane = 0; lane < 32; ++lane) {
    for (std::size_t i = 0; i < accumulators.sums.size() / 32; ++i) {
      const std::size_t token = (i / 4 * 8) + (lane % 4 * 2) + (i % 2);
      const std::size_t row = (lane / 4) + (i / 2 % 2 * 8);
      visit(accumulators.of_lanes[lane][i], accumulators.sums[(16 * token) + row]);
    }
  }
}

auto first_lane(const Accumulators& accumulators) { return accumulators.of_lanes[0]; }

/// Takes the lanes' sums into flight, unless an earlier wgmma already has.
std::list<Accumulators>::iterator take_accumulators(Pipeline& pipeline) {
  const std::span<float> own = pipeline.lanes[0].issuing->sums;
  auto taken = std::ranges::find(pipeline.accumulators, own.data(), first_lane);
  if (taken == pipeline.accumulators.end()) {
    taken = pipeline.accumulators.emplace(taken);
    taken->sums.resize(32 * own.size());
    std::ranges::transform(pipeline.lanes, taken->of_lanes.begin(),
                           [](const Lane& lane) { return lane.issuing->sums.data(); });
    for_each_sum(*taken, [](float& in_lane, float& sum) {
      sum = std::exchange(in_lane, std::bit_cast<float>(in_flight_bits));
    });
  }
  if (taken->sums.size() != 32 * own.size()) fault("wgmmas of two shapes share sums in flight");
  ++taken->wgmmas;
  return taken;
}

std::size_t tokens_of(const Product& product) { return product.accumulators->sums.size() / 16; }

/// The address of half 0 or 1 of a token's 32 bytes.
std::uint32_t unit_of(const Product& product, std::size_t token, std::size_t half) {
  return swizzled(static_cast<std::uint32_t>(product.b + (128 * token) + (unit_bytes * half)));
}

void start(Pipeline& pipeline) {
  const Wgmma& first = *pipeline.lanes[0].issuing;
  if (std::exchange(pipeline.stage, phases_awaited()) != phases_awaited()) {
    pipeline.issued_in_stage = 0;
  }
  Product product{.type = first.type,
                  .a = {},
                  .b = first.b,
                  .accumulate = first.accumulate,
                  .accumulators = take_accumulators(pipeline),
                  .group = pipeline.committed_groups,
                  .a_array = first.a.data(),
                  .place_in_stage = pipeline.issued_in_stage++};
  for (std::size_t lane = 0; lane < 32; ++lane) {
    const Wgmma& own = *pipeline.lanes[lane].issuing;
    if (own.b != first.b || own.accumulate != first.accumulate) {
      fault("the lanes of a warp disagree about a wgmma");
    }
    // Lane t of a quad holds words t and 4 + t of a row's eight, in two rows that are 8 apart.
    for (std::size_t i = 0; i < 4; ++i) {
      OperandRow& row = product.a[(lane / 4) + (i % 2 * 8)];
      std::memcpy(&row[4 * ((lane % 4) + (i / 2 * 4))], &own.a[i], 4);
    }
  }
  for (std::size_t i = 0; i < 2 * tokens_of(product); ++i) {
    begin_async_read(*current->block, unit_of(product, i / 2, i % 2));
  }
  for (const Product& earlier : pipeline.in_flight) {
    if (earlier.a_array == product.a_array && earlier.place_in_stage == product.place_in_stage &&
        earlier.a != product.a) {
      fault("the next stage overwrites the registers of a wgmma that may still read them");
    }
  }
  pipeline.in_flight.push_back(product);
}

void complete_oldest(Pipeline& pipeline) {
  const Product& product = pipeline.in_flight.front();
  std::vector<OperandRow> tokens(tokens_of(product));
  for (std::size_t i = 0; i < 2 * tokens.size(); ++i) {
    std::copy_n(end_async_read(*current->block, unit_of(product, i / 2, i % 2)), unit_bytes,
                &tokens[i / 2][i % 2 * unit_bytes]);
  }
  Accumulators& accumulators = *product.accumulators;
  if (!product.accumulate) std::ranges::fill(accumulators.sums, 0.0F);
  add_products(product.type, product.a, tokens, accumulators.sums);
  if (--accumulators.wgmmas == 0) {
    for_each_sum(accumulators, [](float& in_lane, float sum) {
      if (std::bit_cast<std::uint32_t>(std::exchange(in_lane, sum)) != in_flight_bits) {
        fault("a wgmma's sums were written before the wait that covers it");
      }
    });
    pipeline.accumulators.erase(product.accumulators);
  }
  pipeline.in_flight.pop_front();
}

}  // namespace

void fence_wgmmas() {
  Lane& lane = pipelines[current->warp].lanes[current->lane];
  lane.fenced = true;
  for (Registers& registers : lane.registers) copy_at_fence(registers);
}

void issue(const Wgmma& wgmma) {
  Pipeline& pipeline = pipelines[current->warp];
  Lane& lane = pipeline.lanes[current->lane];
  if (!lane.fenced) fault("a group of wgmmas does not begin with wgmma_fence");
  require_unchanged_since_fence(lane, std::as_bytes(wgmma.a));
  // Sums that are in flight need no fence, and their completion checks that nothing wrote them.
  if (std::bit_cast<std::uint32_t>(wgmma.sums[0]) != in_flight_bits) {
    require_unchanged_since_fence(lane, std::as_bytes(wgmma.sums));
  }
  lane.issuing = &wgmma;
  once_for_warp(pipeline, [&] { start(pipeline); });
}

void commit_wgmmas() {
  Pipeline& pipeline = pipelines[current->warp];
  pipeline.lanes[current->lane].fenced = false;
  once_for_warp(pipeline, [&] { ++pipeline.committed_groups; });
}

void wait_for_wgmmas(unsigned pending_groups) {
  Pipeline& pipeline = pipelines[current->warp];
  const auto oldest_is_due = [&] {
    return !pipeline.in_flight.empty() &&
           pipeline.in_flight.front().group + pending_groups < pipeline.committed_groups;
  };
  once_for_warp(pipeline, [&] {
    if (oldest_is_due()) give_way();
    while (oldest_is_due()) complete_oldest(pipeline);
  });
}

void require_stage_unused(std::uint32_t barrier) {
  for (const Product& product : pipelines[current->warp].in_flight) {
    if (guard_of(*current->block, unit_of(product, 0, 0)) == barrier) {
      fault("a stage is released while a wgmma may still read it");
    }
  }
}

void retire_wgmmas() {
  for (const auto& [warp, pipeline] : pipelines) {
    if (!pipeline.in_flight.empty()) fault("a warp ends without committing and awaiting a wgmma");
  }
  pipelines.clear();
}

}  // namespace stand_in
