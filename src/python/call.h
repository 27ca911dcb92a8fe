// One call from Python: its arguments as C++ values, and its result as the caller's kind of tensor.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "python/frameworks.h"
#include "tilewright/context.h"

namespace tilewright::python {

class Call {
 public:
  /// Whether the result depends smoothly on the inputs, so that dropping their gradient would
  /// mislead.
  enum class Gradients : std::uint8_t { refuse, ignore };

  struct Output {
    nb::object object;
    MutableTensorView view;
  };

  explicit Call(const char* op, Gradients gradients = Gradients::refuse)
      : op_(op), check_(op), gradients_(gradients) {}

  TensorView input(Name name, nb::handle object) { return view_of(name, object, false); }
  std::optional<TensorView> optional_input(Name name, nb::handle object);

  /// A PyTorch tensor if any input was one, else a NumPy array.
  Output allocate(const ResultSpec& spec);

  /// The caller's `out`, or a new tensor as `describe()` says if that is None.
  template <class Describe>
  Output output(nb::handle out, Describe describe) {
    return out.is_none() ? allocate(describe()) : given(out);
  }

  /// Calls `body(context)` without the GIL.
  template <class Body>
  void run(Body body) {
    {
      const nb::gil_scoped_release release;
      body(context_);
    }
    if (written_tensor_.is_valid()) bump_version(written_tensor_);
  }

  const Context& context() const { return context_; }
  const Checks& check() const { return check_; }

  int64_t integer(const char* name, nb::handle object, int bits = 64) const;
  int small_integer(const char* name, nb::handle object) const {
    return static_cast<int>(integer(name, object, 32));
  }

  /// From a NumPy or PyTorch dtype, or its name.
  DType dtype(const char* name, nb::handle object, DTypeSet allowed) const;

  /// The enumerator at the position of `object` among `choices`.
  template <class Enum>
  Enum choice(const char* name, nb::handle object,
              std::initializer_list<const char*> choices) const {
    return static_cast<Enum>(position_among(name, object, choices));
  }

 private:
  Output given(nb::handle out);
  TensorView view_of(Name name, nb::handle object, bool writable);
  bool needs_adapter(nb::handle tensor);
  bool try_view(nb::handle object, bool writable, TensorView& view);
  int position_among(const char* name, nb::handle object,
                     std::initializer_list<const char*> choices) const;

  const char* op_;
  Checks check_;
  Gradients gradients_;
  Context context_;
  std::optional<bool> recording_;
  nb::handle first_tensor_;
  nb::handle written_tensor_;
  std::vector<nb::object> adapted_;  ///< Kept alive for their views.
};

}  // namespace tilewright::python
