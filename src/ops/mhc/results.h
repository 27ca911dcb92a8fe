// Checks and staging for calls with many tensors, some of which may be absent.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/checks.h"
#include "core/staging.h"

namespace tilewright::mhc {

struct Named {
  const char* name;
  std::optional<TensorView> view;
};

/// What a tensor must be, if it is given.
struct Expected {
  Named tensor;
  ResultSpec spec;
  const char* may_be = nullptr;  ///< The input that a result may overwrite.
};

inline Expected like(const Named& tensor, const Named& model, const char* may_be = nullptr) {
  return {tensor, model.view ? ResultSpec{model.view->dtype, model.view->shape} : ResultSpec{},
          may_be};
}

void check_expected(Checks& check, const Expected& expected);

/// Each result is as expected, and shares no memory with itself, an input or another result.
void check_results(Checks& check, std::initializer_list<Expected> results,
                   std::initializer_list<Named> inputs);

/// Stages a tensor that is given. An absent one has null data and no strides, and so null rows.
TensorView staged(Staging& call, const std::optional<TensorView>& view, int dense_axes);
Output staged(Staging& call, const std::optional<MutableTensorView>& view, int dense_axes);

}  // namespace tilewright::mhc
