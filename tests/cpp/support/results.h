// Checks a call that has several results.
#pragma once

#include "support/harness.h"

namespace tilewright::test {

struct Wanted {
  DType dtype;
  Dims shape;
  Array<Sum> want;
};

/// `expect_result` for a call with several results.
inline void expect_results(Random& random, const std::vector<Wanted>& results,
                           const std::function<void(std::vector<Tensor>&, const Context&)>& run) {
  std::vector<std::vector<double>> first;
  for_each_schedule(random, [&](const Context& context) {
    std::vector<Tensor> outs;
    outs.reserve(results.size());
    for (const Wanted& result : results) {
      outs.emplace_back(result.dtype, result.shape, random, Tensor::Use::output);
    }
    run(outs, context);
    for (std::size_t i = 0; i < outs.size(); ++i) {
      SCOPED_TRACE(text("result ", i, ", ", results[i].dtype, ' ', results[i].shape));
      if (i < first.size()) {
        EXPECT_TRUE(identical(outs[i].values(), first[i]));
      } else {
        EXPECT_TRUE(close(first.emplace_back(outs[i].values()), results[i].want, results[i].dtype));
      }
      EXPECT_TRUE(outs[i].gaps_are_intact());
    }
  });
}

}  // namespace tilewright::test
