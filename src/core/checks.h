// Argument checks. Every message reads "operator: argument must ..., got ...".
#pragma once

#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>
#include <string_view>

#include "core/dtypes.h"
#include "core/layout.h"
#include "core/text.h"
#include "tilewright/error.h"

namespace tilewright {

/// The limit on a tensor's elements. It is far above any memory, and low enough that no offset or
/// count computed from a tensor overflows.
inline constexpr int64_t max_elements = int64_t{1} << 56;

/// An argument's name, with its position if it is one of a list.
struct Name {
  std::string_view base;
  int64_t position = -1;

  Name(const char* name) : base(name) {}
  Name(const char* list, int64_t index) : base(list), position(index) {}

  friend std::ostream& operator<<(std::ostream& stream, const Name& name) {
    stream << name.base;
    return name.position < 0 ? stream : stream << '[' << name.position << ']';
  }
};

/// A tensor argument with its name. It only refers to the view, which must outlive it.
struct Argument {
  Name name;
  const TensorView& view;

  const TensorView* operator->() const { return &view; }
};

/// What a caller must allocate for an operator's result.
struct ResultSpec {
  DType dtype;
  Dims shape;
};

/// An argument that the caller may have left out. Like `Argument`, it only refers to its view.
struct OptionalArgument {
  Name name;
  const TensorView* view = nullptr;  ///< Null if it was left out.

  explicit OptionalArgument(Name called) : name(called) {}
  OptionalArgument(const Argument& argument) : name(argument.name), view(&argument.view) {}
  OptionalArgument(Name called, const TensorView& given) : name(called), view(&given) {}
  OptionalArgument(Name called, const std::optional<TensorView>& given)
      : name(called), view(given ? &*given : nullptr) {}
};

/// The dtypes and shape that an optional tensor must have, if the caller has given it.
struct Expected {
  const char* name;
  std::optional<TensorView> view;
  DTypeSet dtypes;
  Dims shape;
  const char* may_overwrite = nullptr;  ///< Names an input that a result may replace in place.
  const Argument* source = nullptr;     ///< The argument that errors cite for the shape.

  static Expected as(const char* name, const std::optional<TensorView>& view,
                     const ResultSpec& spec) {
    return {name, view, {spec.dtype}, spec.shape};
  }

  /// Expects the dtype and shape of `model`.
  static Expected like(const char* name, const std::optional<TensorView>& view,
                       const TensorView& model, const char* may_overwrite = nullptr) {
    return {name, view, {model.dtype}, model.shape, may_overwrite};
  }
};

/// Checks the arguments of one call. Each method throws if its condition does not hold.
class Checks {
 public:
  explicit Checks(std::string_view op) : op_(op) {}

  template <class Failure = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Failure(text(op_, ": ", parts...));
  }

  /// Requires that the view is well formed, has one of `dtypes`, and is on the same device as the
  /// first tensor checked. Every tensor must pass through here before any other check.
  void tensor(const Argument& argument, DTypeSet dtypes);

  /// The same, for a tensor that must have the dtype of another.
  void tensor_like(const Argument& argument, const Argument& source);

  void shape(const Argument& argument, const Dims& expected) const;

  /// The same, for a shape that follows from another argument's.
  void shape(const Argument& argument, const Dims& expected, const Argument& source) const;

  /// `pattern`, such as "[..., n, D]", says what the axes are.
  void min_rank(const Argument& argument, int rank, std::string_view pattern) const;

  /// Returns `dim` counted from the front.
  int axis(int64_t dim, const Argument& argument) const;

  [[noreturn]] void bad_index(const char* name, const Dims& position, int64_t value,
                              Range allowed) const;

  /// Requires that `out` shares no memory with itself or with any of `inputs`. `out` must either be
  /// exactly the view `in_place`, or share no memory with it.
  void writable(const Argument& out, std::initializer_list<Argument> inputs,
                const std::optional<Argument>& in_place = std::nullopt) const;

  void separate(const Argument& out, const Argument& input) const;

  /// Requires that the tensor is as expected, unless it was left out.
  void optional_tensor(const Expected& expected);

  /// Requires that each result that was given is as expected, and shares no memory with itself, an
  /// input or another result.
  void results(std::initializer_list<Expected> expected, std::span<const OptionalArgument> inputs);
  void results(std::initializer_list<Expected> expected,
               std::initializer_list<OptionalArgument> inputs) {
    results(expected, std::span(inputs));
  }

 private:
  void well_formed(const Argument& argument) const;
  void on_common_device(const Argument& argument);

  std::string_view op_;
  std::optional<Name> first_;
  Device device_;
};

}  // namespace tilewright
