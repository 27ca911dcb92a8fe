#include "ops/mhc/results.h"

namespace tilewright::mhc {
namespace {

MutableTensorView absent() {
  MutableTensorView view;
  while (view.rank() < Dims::max_rank) {  // enough axes to number any tokens
    view.shape.push_back(1);
    view.strides.push_back(0);
  }
  return view;
}

}  // namespace

void check_expected(Checks& check, const Expected& expected) {
  if (!expected.tensor.view) return;
  const Argument argument{expected.tensor.name, *expected.tensor.view};
  check.tensor(argument, {expected.spec.dtype});
  check.shape(argument, expected.spec.shape);
}

void check_results(Checks& check, std::initializer_list<Expected> results,
                   std::initializer_list<Named> inputs) {
  for (const Expected& result : results) {
    if (!result.tensor.view) continue;
    check_expected(check, result);
    const Argument written{result.tensor.name, *result.tensor.view};
    std::optional<Argument> in_place;
    for (const Named& input : inputs) {
      if (!input.view) continue;
      if (result.may_be != nullptr && std::string_view(result.may_be) == input.name) {
        in_place.emplace(Argument{input.name, *input.view});
      } else {
        check.separate(written, {input.name, *input.view});
      }
    }
    check.writable(written, {}, in_place);
    for (const Expected* other = results.begin(); other != &result; ++other) {
      const Named& earlier = other->tensor;
      if (earlier.view) check.separate(written, {earlier.name, *earlier.view});
    }
  }
}

TensorView staged(Staging& call, const std::optional<TensorView>& view, int dense_axes) {
  return view ? call.input(*view, dense_axes) : absent();
}

Output staged(Staging& call, const std::optional<MutableTensorView>& view, int dense_axes) {
  return view ? call.output(*view, dense_axes) : Output{absent(), std::nullopt};
}

}  // namespace tilewright::mhc
