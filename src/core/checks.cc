// The argument checks that all operators share, and the wording of their errors.
#include "core/checks.h"

#include <algorithm>
#include <cmath>

#include "core/build.h"
#include "core/overlap.h"

namespace tilewright {

void Checks::well_formed(const Argument& argument) const {
  const TensorView& view = argument.view;
  if (view.strides.size() != view.rank()) {
    fail(argument.name, " must have a stride for each axis of ", view.shape, ", got ",
         view.strides);
  }

  // Sizes are multiplied as doubles, because an absurd shape would overflow an integer.
  constexpr auto limit = static_cast<double>(max_elements);
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] < 0) fail(argument.name, " must have no negative size, got ", view.shape);
    const double extent = std::max(static_cast<double>(view.shape[axis]), 1.0);
    elements *= extent;
    reach += (extent - 1) * std::abs(static_cast<double>(view.strides[axis]));
  }
  if (elements >= limit || reach >= limit) {
    fail(argument.name, " must span fewer than 2^56 elements, got shape ", view.shape,
         " with strides ", view.strides);
  }
  if (view.data == nullptr && element_count(view) > 0) {
    fail(argument.name, " must have memory for its shape ", view.shape, ", got a null pointer");
  }
}

void Checks::on_common_device(const Argument& argument) {
  if (!first_) {
    first_ = argument.name;
    device_ = argument->device;
    if (is_gpu(device_) && !has_cuda) {
      fail<DeviceError>(argument.name,
                        " must be on cpu, since tilewright was built without CUDA, got ", device_);
    }
  } else if (argument->device != device_) {
    fail(argument.name, " must be on ", device_, " like ", *first_, ", got ", argument->device);
  }
}

void Checks::tensor(const Argument& argument, DTypeSet dtypes) {
  if (!dtypes.contains(argument->dtype)) {
    fail<TypeError>(argument.name, " must have dtype ", dtypes.text(), ", got ", argument->dtype);
  }
  well_formed(argument);
  on_common_device(argument);
}

void Checks::tensor_like(const Argument& argument, const Argument& source) {
  if (argument->dtype != source->dtype) {
    fail<TypeError>(argument.name, " must have dtype ", source->dtype, " to match ", source.name,
                    ", got ", argument->dtype);
  }
  tensor(argument, {source->dtype});
}

void Checks::shape(const Argument& argument, const Dims& expected) const {
  if (argument->shape != expected) {
    fail(argument.name, " must have shape ", expected, ", got ", argument->shape);
  }
}

void Checks::shape(const Argument& argument, const Dims& expected, const Argument& source) const {
  if (argument->shape != expected) {
    fail(argument.name, " must have shape ", expected, " to match ", source.name, ' ',
         source->shape, ", got ", argument->shape);
  }
}

void Checks::min_rank(const Argument& argument, int rank, std::string_view pattern) const {
  if (argument->rank() < rank) {
    fail(argument.name, " must have shape ", pattern, ", got ", argument->shape);
  }
}

int Checks::axis(int64_t dim, const Argument& argument) const {
  const int rank = argument->rank();
  if (rank == 0) fail(argument.name, " must have at least one axis, got shape []");
  if (dim < -rank || dim >= rank) {
    fail<IndexError>("dim must be in [", -rank, ", ", rank - 1, "] for ", argument.name, ' ',
                     argument->shape, ", got ", dim);
  }
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

void Checks::bad_index(const char* name, const Dims& position, int64_t value, Range allowed) const {
  fail<IndexError>(name, position, " must be in [", allowed.begin, ", ", allowed.end, "), got ",
                   value);
}

void Checks::separate(const Argument& out, const Argument& input) const {
  if (may_overlap(out.view, input.view)) {
    fail(out.name, " must not share memory with ", input.name, ", got views that overlap");
  }
}

void Checks::writable(const Argument& out, std::initializer_list<Argument> inputs,
                      const std::optional<Argument>& in_place) const {
  if (may_overlap_itself(out.view)) {
    fail(out.name, " must have an address of its own for each element, got shape ", out->shape,
         " with strides ", out->strides, ", which overlap");
  }
  for (const Argument& input : inputs) separate(out, input);
  if (in_place && !is_same_view(out.view, in_place->view) &&
      may_overlap(out.view, in_place->view)) {
    fail(out.name, " must be exactly ", in_place->name,
         " or share no memory with it, got views that overlap");
  }
}

void Checks::optional_tensor(const Expected& expected) {
  if (!expected.view) return;
  const Argument argument{expected.name, *expected.view};
  tensor(argument, expected.dtypes);
  if (expected.source != nullptr) return shape(argument, expected.shape, *expected.source);
  shape(argument, expected.shape);
}

void Checks::results(std::initializer_list<Expected> expected,
                     std::span<const OptionalArgument> inputs) {
  for (const Expected& result : expected) {
    if (!result.view) continue;
    optional_tensor(result);
    const Argument written{result.name, *result.view};
    std::optional<Argument> in_place;
    for (const OptionalArgument& input : inputs) {
      if (input.view == nullptr) continue;
      if (result.may_overwrite != nullptr && input.name.base == result.may_overwrite) {
        in_place.emplace(Argument{input.name, *input.view});
      } else {
        separate(written, {input.name, *input.view});
      }
    }
    writable(written, {}, in_place);
    for (const Expected& earlier : std::span(expected.begin(), &result)) {
      if (earlier.view) separate(written, {earlier.name, *earlier.view});
    }
  }
}

}  // namespace tilewright
