// Every plan covers each element exactly once, is balanced and fits its memory.
#include <map>

#include "ops/finite/scan_plan.h"
#include "ops/mhc/post/post_plan.h"
#include "ops/mhc/pre/pre_plan.h"
#include "ops/mx/convert/convert_plan.h"
#include "ops/mx/matmul/cpu/engine.h"
#include "ops/mx/matmul/round_plan.h"
#include "ops/scatter/scatter_work_plan.h"
#include "ops/softmax/softmax_plan.h"
#include "support/harness.h"

namespace tilewright::test {
namespace {

/// Each number of workers from 1 to 132, a few times over.
void for_each_hardware(const std::function<void(Random&, const Hardware&)>& body) {
  int64_t turn = 0;
  for_each_seed(3 * 132, [&](Random& random) {
    const Hardware hardware{(turn++ % 132) + 1,
                            random.pick({25 << 10, 64 << 10, 192 << 10, 2 << 20})};
    SCOPED_TRACE(text(hardware.workers, " workers with ", hardware.fast_memory, " bytes"));
    body(random, hardware);
  });
}

void expect_balanced(const Split& split, const Hardware& hardware) {
  EXPECT_EQ(split.workers, std::min(split.units, hardware.workers));
  int64_t next = 0;
  for (int64_t worker = 0; worker < split.workers; ++worker) {
    const Range share = split.share(worker);
    EXPECT_EQ(share.begin, next);
    EXPECT_GE(share.size(), split.units / split.workers);
    EXPECT_LE(share.size(), ceil_div(split.units, split.workers));
    next = share.end;
  }
  EXPECT_EQ(next, split.units);
}

/// Collects, for each row, the ranges of columns that were visited.
class Coverage {
 public:
  void add(Tile tile) {
    if (tile.cols.size() == 0) return;
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      EXPECT_TRUE(ends_.emplace(std::pair(row, tile.cols.begin), tile.cols.end).second);
    }
  }

  void expect_exactly(const std::vector<int64_t>& row_lengths) {
    for (int64_t row = 0; const int64_t length : row_lengths) {
      int64_t col = 0;
      while (col < length) {
        const auto visit = ends_.extract({row, col});
        ASSERT_FALSE(visit.empty()) << text("nobody starts at row ", row, " column ", col);
        col = visit.mapped();
      }
      ASSERT_EQ(col, length);
      ++row;
    }
    EXPECT_TRUE(ends_.empty());
  }

  void expect_exactly(int64_t rows, int64_t cols) {
    expect_exactly(std::vector(static_cast<std::size_t>(rows), cols));
  }

 private:
  std::map<std::pair<int64_t, int64_t>, int64_t> ends_;
};

void expect_sound(const RowPlan& plan, const Hardware& hardware, int64_t rows, int64_t cols,
                  int64_t element_bytes, int64_t granule = 1) {
  SCOPED_TRACE(text(rows, " x ", cols));
  expect_balanced(plan.split, hardware);
  EXPECT_LE(plan.tile_bytes, hardware.fast_memory);
  Coverage coverage;
  for (int64_t worker = 0; worker < plan.split.workers; ++worker) {
    plan.for_each_tile(plan.split.share(worker), [&](Tile tile) {
      coverage.add(tile);
      EXPECT_LE(tile.rows.size() * tile.cols.size() * element_bytes, plan.tile_bytes);
      EXPECT_EQ(tile.cols.begin % granule, 0);
    });
  }
  coverage.expect_exactly(rows, cols);
}

TEST(Plan, Softmax) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const DType dtype = random.float_dtype();
    const auto result = random.pick({softmax::Result::front, softmax::Result::gradient});
    const int64_t element_bytes = size_of(dtype) * (result == softmax::Result::front ? 2 : 3);
    const int64_t rows = random.size(300);
    const int64_t cols = random.size(40000);
    expect_sound(make_plan(result, {rows, cols, 1}, dtype, hardware), hardware, rows, cols,
                 element_bytes, softmax::chunk_columns);
    const int64_t inner = 2 + random.size(3000);
    expect_sound(make_plan(result, {rows, cols, inner}, dtype, hardware), hardware, rows, inner,
                 element_bytes);
  });
}

TEST(Plan, SoftmaxKeepsUpstreamSteps) {
  const Hardware npu{40, 192 << 10};
  const auto plan = [&](int64_t cols) {
    return make_plan(softmax::Result::front, {960, cols, 1}, DType::float32, npu);
  };
  for (const auto& [cols, step] :
       {std::pair{255, 64}, {256, 32}, {511, 32}, {512, 16}, {4096, 2}, {8191, 2}, {8192, 1}}) {
    EXPECT_EQ(plan(cols).step, step) << cols;
  }
  std::vector<int64_t> steps;
  plan(960).for_each_tile(plan(960).split.share(39),
                          [&](Tile tile) { steps.push_back(tile.rows.size()); });
  EXPECT_EQ(steps, (std::vector<int64_t>{16, 8}));
}

TEST(Plan, Finite) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    std::vector<int64_t> sizes(static_cast<std::size_t>(random.size(300)));
    for (int64_t& bytes : sizes) bytes = 2 * random.size(100000);
    const finite::Plan plan(sizes, hardware);
    expect_balanced(plan.split(), hardware);
    Coverage coverage;
    for (int64_t worker = 0; worker < plan.split().workers; ++worker) {
      int64_t blocks = 0;
      plan.for_each_step(plan.split().share(worker), [&](std::size_t tensor, Range bytes) {
        const auto row = static_cast<int64_t>(tensor);
        coverage.add({{row, row + 1}, bytes});
        blocks += ceil_div(bytes.size(), 32);
        EXPECT_LE(bytes.size(), hardware.fast_memory);
        return true;
      });
      EXPECT_EQ(blocks, plan.split().share(worker).size());
    }
    coverage.expect_exactly(sizes);
  });
}

TEST(Plan, Mhc) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const DType dtype = random.float_dtype();
    const mhc::Shape shape{random.size(300), random.between(1, 8), random.size(8000)};
    expect_sound(mhc::make_post_plan(shape, dtype, hardware), hardware, shape.tokens, shape.width,
                 ((2 * shape.streams) + 1) * size_of(dtype));
  });
}

mhc::PreShape random_pre_shape(Random& random) {
  const int64_t n = random.between(1, 8);
  return {{random.size(9000), n, random.size(8000)}, random.one_in(4) ? n : n * (n + 2)};
}

TEST(Plan, MhcPre) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const mhc::PreShape shape = random_pre_shape(random);
    const DType dtype = random.float_dtype();
    const mhc::PrePlan plan = mhc::make_pre_plan(shape, dtype, hardware);
    expect_balanced(plan.split, hardware);
    EXPECT_LE(plan.block, mhc::max_block);
    if (plan.block > mhc::token_group) {
      EXPECT_LE(plan.block * shape.streams * shape.width * size_of(dtype), hardware.fast_memory);
    }
    EXPECT_GE(plan.split.workers,
              std::min(hardware.workers, ceil_div(shape.tokens, mhc::max_block)));
  });
  EXPECT_EQ(mhc::make_pre_plan({{1, 4, 4096}, 24}, DType::bfloat16, {8, 1 << 20}).split.workers, 8);
}

TEST(Plan, MhcPreBackward) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const mhc::PreShape shape = random_pre_shape(random);
    const mhc::PreBackwardPlan plan = mhc::make_pre_backward_plan(shape, hardware);
    expect_balanced(plan.split, hardware);
    EXPECT_GE(plan.parts * plan.part, shape.tokens);
    EXPECT_GE(plan.slices * plan.slice, shape.width);
    if (plan.slice > 32) {
      EXPECT_LE(plan.tile_floats() * 4, hardware.fast_memory);
    }
    EXPECT_EQ(plan.part, mhc::make_pre_backward_plan(shape, {1, 1 << 20}).part);
  });
}

TEST(Plan, MhcPreOnAmx) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const mhc::PreShape shape = random_pre_shape(random);
    const mhc::PrePlan plan = mhc::make_amx_pre_plan(shape, hardware);
    expect_balanced(plan.split, hardware);
    EXPECT_LE(plan.block, mhc::amx_block);
    EXPECT_EQ(plan.block % mhc::amx_side, 0);
    EXPECT_GE(plan.split.workers,
              std::min(hardware.workers, ceil_div(shape.tokens, mhc::amx_side) * plan.pieces));

    const mhc::PreBackwardPlan backward = mhc::make_amx_pre_backward_plan(shape, hardware);
    const mhc::PreBackwardPlan alone = mhc::make_amx_pre_backward_plan(shape, {1, 1 << 20});
    expect_balanced(backward.split, hardware);
    EXPECT_EQ(backward.part, alone.part);
    EXPECT_EQ(backward.slice, alone.slice);
  });
}

TEST(Plan, OneTokenFillsAllWorkers) {
  EXPECT_EQ(mhc::make_post_plan({1, 4, 4096}, DType::bfloat16, {40, 192 << 10}).split.workers, 40);
}

TEST(Plan, ScatterMeanDivAndConversions) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const DType dtype = random.float_dtype();
    const int64_t rows = random.size(300);
    const int64_t cols = random.size(40000);
    expect_sound(scatter::make_div_plan(rows, cols, dtype, hardware), hardware, rows, cols,
                 2 * size_of(dtype));
    expect_sound(mx::make_conversion_plan("op", rows, cols, dtype, hardware), hardware, rows, cols,
                 size_of(dtype) + 1, mx::conversion_granule);
  });
}

TEST(Plan, ScatterMean) {
  for_each_hardware([](Random& random, const Hardware& hardware) {
    const DType dtype = random.float_dtype();
    const scatter::Shape shape{random.between(1, 3), random.size(40000), 1 + random.size(2500),
                               1 + random.size(3000)};
    const scatter::MeanPlan plan = make_mean_plan(shape, dtype, random.one_in(2), hardware);
    expect_balanced(plan.split, hardware);
    EXPECT_LE(plan.tile_bytes, hardware.fast_memory);
    Coverage columns;  // of each part
    Coverage steps;    // of each slice
    for (int64_t number = 0; number < plan.split.units; ++number) {
      const scatter::MeanPlan::Unit unit = plan.unit(number);
      const int64_t part = (unit.batch * plan.parts) + unit.part;
      const int64_t slice = (unit.batch * plan.slices()) + (unit.cols.begin / plan.slice);
      columns.add({{part, part + 1}, unit.cols});
      steps.add({{slice, slice + 1}, unit.steps});
      EXPECT_LE(plan.tile_rows * unit.cols.size() * size_of(dtype), plan.tile_bytes);
    }
    const bool tables = plan.method == scatter::MeanPlan::Method::tables;
    columns.expect_exactly(shape.batches * plan.parts, shape.width);
    steps.expect_exactly(shape.batches * plan.slices(),
                         shape.length + (tables ? 0 : shape.segments));
  });
}

/// Of any engine that this CPU has for a product of that shape.
mx::Geometry any_geometry(Random& random, const mx::Shape& shape) {
  const std::vector<cpu::Isa> isas = cpu::supported_isas();
  cpu::Machine machine = cpu::machine();
  machine.isa = isas[static_cast<std::size_t>(random.between(0, std::ssize(isas) - 1))];
  machine.tuning.fast_bfloat16_dot = true;
  const mx::on_cpu::ProductKind kind{
      random.pick({mx::on_cpu::Direction::forward, mx::on_cpu::Direction::backward}),
      random.pick({MXFormat::e2m1, MXFormat::e4m3, MXFormat::nvfp4}),
      static_cast<int>(random.between(1, 3)), random.pick({Precision::exact, Precision::fast}),
      shape};
  return mx::on_cpu::choose_engine(kind, machine).geometry;
}

void expect_tile_in_plan(const mx::MatmulPlan& plan, Tile tile) {
  EXPECT_GT(tile.cols.size(), 0);
  EXPECT_LE(tile.rows.size(), plan.tile_rows);
  EXPECT_LE(tile.cols.size(), plan.tile_cols);
  EXPECT_EQ(tile.rows.begin % plan.geometry.row_granule, 0);
  EXPECT_EQ(tile.cols.begin % plan.geometry.col_granule, 0);
}

TEST(Plan, Matmul) {
  for_each_hardware([](Random& random, Hardware hardware) {
    const mx::Shape shape{random.size(200), random.size(1500), random.size(9000)};
    const mx::Geometry geometry = any_geometry(random, shape);
    // Several terms, or decoded weights, make the smallest tile larger.
    if (geometry.terms > 1 || geometry.decoded_bytes > 0) hardware.fast_memory *= 2;
    const mx::MatmulPlan plan = mx::make_matmul_plan(shape, geometry, hardware);
    expect_balanced(plan.split, hardware);
    EXPECT_LE(plan.tile_bytes(), hardware.fast_memory);
    EXPECT_EQ(plan.depth % geometry.step, 0);
    Coverage coverage;
    for (int64_t unit = 0; unit < plan.split.units; ++unit) {
      const Tile tile = plan.tile(unit);
      coverage.add(tile);
      expect_tile_in_plan(plan, tile);
      EXPECT_LE(tile.rows.size() * (tile.cols.size() + geometry.words_for(plan.depth)) * 4,
                plan.tile_bytes());
    }
    coverage.expect_exactly(shape.m, shape.n);
  });
}

TEST(Plan, MatmulDepthDoesNotDependOnTheCache) {
  Random random(0);
  for (int64_t m = 1; m <= 300; ++m) {
    const mx::Geometry geometry = any_geometry(random, {m, 1000, 40000});
    const auto depth = [&](int64_t fast_memory) {
      const mx::Round round{{0, m}, {{0, {0, m}}}};
      return mx::make_round_plan(round, 1000, 40000, {&geometry, 1}, {2, fast_memory})
          .bands[0]
          .depth;
    };
    EXPECT_EQ(depth(1), depth(1 << 30)) << m;
  }
}

TEST(Plan, GroupedMatmul) {
  for_each_hardware([](Random& random, Hardware hardware) {
    hardware.fast_memory = std::max<int64_t>(hardware.fast_memory, 128 << 10);
    std::vector<int64_t> offsets{random.between(0, 3)};
    for (int64_t groups = random.size(12); groups > 0; --groups) {
      offsets.push_back(offsets.back() + (random.one_in(3) ? 0 : random.size(12)) +
                        (random.one_in(100) ? random.between(100, 1200) : 0));
    }
    const int64_t n = random.size(400);
    const int64_t k = random.size(400);
    const int64_t max_rows = random.pick({256, 1024});
    int64_t next = offsets[0];
    for (const mx::Round& round : mx::make_rounds(offsets, max_rows)) {
      EXPECT_EQ(round.rows.begin, std::exchange(next, round.rows.end));
      EXPECT_LE(round.rows.size(), max_rows);
      std::vector<mx::Geometry> geometries;
      for (const auto& [group, rows] : round.bands) {
        EXPECT_GT(rows.size(), 0);  // An idle group has no band.
        EXPECT_GE(round.rows.begin + rows.begin, offsets[static_cast<std::size_t>(group)]);
        EXPECT_LE(round.rows.begin + rows.end, offsets[static_cast<std::size_t>(group) + 1]);
        geometries.push_back(any_geometry(random, {rows.size(), n, k}));
      }
      const mx::RoundPlan plan = mx::make_round_plan(round, n, k, geometries, hardware);
      expect_balanced(plan.split, hardware);
      for (const mx::MatmulPlan& band : plan.bands)
        EXPECT_LE(band.tile_bytes(), hardware.fast_memory);
      Coverage coverage;
      for (int64_t unit = 0; unit < plan.split.units; ++unit) {
        const auto [band, tile] = plan.tile(unit);
        expect_tile_in_plan(plan.bands[band], tile);
        const int64_t first = round.bands[band].rows.begin;
        coverage.add({{first + tile.rows.begin, first + tile.rows.end}, tile.cols});
      }
      coverage.expect_exactly(round.rows.size(), n);
    }
    EXPECT_EQ(next, offsets.back());
  });
}

TEST(Plan, NeedsAWorkerAndRoomForATile) {
  for (const Hardware hardware : {Hardware{0, 1 << 20}, Hardware{4, 7}}) {
    EXPECT_THROW(make_plan(softmax::Result::front, {9, 9, 1}, DType::float32, hardware),
                 ValueError);
    EXPECT_THROW(finite::Plan({64}, hardware), ValueError);
    EXPECT_THROW(mhc::make_post_plan({9, 4, 9}, DType::float32, hardware), ValueError);
    EXPECT_THROW(scatter::make_div_plan(9, 9, DType::float32, hardware), ValueError);
    EXPECT_THROW(scatter::make_mean_plan({1, 9, 9, 9}, DType::float32, false, hardware),
                 ValueError);
    Random random(0);
    EXPECT_THROW(mx::make_matmul_plan({9, 9, 9}, any_geometry(random, {9, 9, 9}), hardware),
                 ValueError);
  }
}

}  // namespace
}  // namespace tilewright::test
