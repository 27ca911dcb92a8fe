// One call from Python: its arguments as C++ values, and its result as the caller's kind of tensor.
#pragma once

#include <initializer_list>
#include <memory_resource>
#include <new>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "ops/checked.h"
#include "python/frameworks.h"
#include "python/interpreter_exit.h"
#include "tilewright/context.h"

namespace tilewright::python {

/// Takes scratch memory from new tensors of the same kind as `like`. A GPU needs this, because only
/// PyTorch's allocator knows the current stream and whether a graph is being captured.
class TensorMemory final : public std::pmr::memory_resource {
 public:
  TensorMemory(const char* op, nb::handle like) : op_(op), like_(like) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  /// Freeing a tensor needs the GIL, so the memory is kept until `tensors_` is destroyed.
  void do_deallocate(void*, std::size_t, std::size_t) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  const char* op_;
  nb::handle like_;
  std::vector<nb::object> tensors_;
};

/// Checks the inputs when they are first needed, for an export that takes `out`. That is before a
/// result is allocated, but after an `out` that the caller gave has been converted.
template <class Inputs>
class LazilyChecked {
 public:
  LazilyChecked(const char* op, const Inputs& inputs) : op_(op), inputs_(inputs) {}
  LazilyChecked(const char* op, const Inputs&& inputs) = delete;  // A temporary would dangle.

  const Checked<Inputs>& get() { return checked_ ? *checked_ : checked_.emplace(op_, inputs_); }

 private:
  const char* op_;
  const Inputs& inputs_;
  std::optional<Checked<Inputs>> checked_;
};

/// An export makes one of these, converts its arguments with it, and runs the operator through it.
class Call {
 public:
  /// What to do with an input that requires a gradient. A differentiable operator refuses it,
  /// because its result would silently have none.
  enum class Gradients : std::uint8_t { refuse, ignore };

  struct Output {
    nb::object object;
    MutableTensorView view;
  };

  explicit Call(const char* op, Gradients gradients = Gradients::refuse)
      : op_(op), check_(op), gradients_(gradients) {
    follow_torch_threads();
    if (allocation_is_replaced()) context_.scratch = &memory_.emplace("scratch", nb::handle());
  }

  TensorView input(Name name, nb::handle object);
  std::optional<TensorView> optional_input(Name name, nb::handle object);

  /// Fills in an empty view as `input` would, but only for an ordinary PyTorch tensor, which needs
  /// no Python code and no change to this call. Returns false for any other object.
  bool try_plain_input(nb::handle object, TensorView& view) const;

  /// Views one of several tensors that the call updates. The caller bumps their version counters.
  MutableTensorView in_place(Name name, nb::handle object);

  /// Makes a result, which is a PyTorch tensor if any input was one, and else a NumPy array.
  Output allocate(const ResultSpec& spec);

  /// The caller's `out`, or a new tensor as `describe()` says if that is None. `replaceable` names
  /// the input, if any, that `out` may be.
  template <class Describe>
  Output output(nb::handle out, Describe describe, std::string_view replaceable = {}) {
    return out.is_none() ? allocate(describe()) : given(out, replaceable);
  }

  /// Calls `body(context)` without the GIL.
  template <class Body>
  auto unlocked(Body body) const {
    leave_gradients_to_dispatcher();
    try {
      const nb::gil_scoped_release release;
      return body(context_);
    } catch (const std::bad_alloc&) {
      fail_for_lack_of_memory();
    }
  }

  /// Calls `body(context)` without the GIL, and then tells autograd that `out` was written.
  template <class Body>
  void run(Body body) {
    unlocked(body);
    if (written_tensor_.is_valid()) bump_version(written_tensor_);
  }

  const Checks& check() const { return check_; }

  int64_t integer(const char* name, nb::handle object, int bits = 64) const;
  int small_integer(const char* name, nb::handle object) const {
    return static_cast<int>(integer(name, object, 32));
  }
  double number(const char* name, nb::handle object) const;

  /// Accepts a NumPy or PyTorch dtype, or the name of one.
  DType dtype(const char* name, nb::handle object, DTypeSet allowed) const;

  /// The enumerator at the position of `object` among `choices`.
  template <class Enum>
  Enum choice(const char* name, nb::handle object,
              std::initializer_list<const char*> choices) const {
    return static_cast<Enum>(position_among(name, object, choices));
  }

 private:
  struct Input {
    Name name;
    TensorView view;
  };

  Output given(nb::handle out, std::string_view replaceable);
  TensorView view_of(Name name, nb::handle object, bool writable);
  bool needs_adapter(nb::handle tensor);

  /// Raises `NeedsDispatcher` if an input requires a gradient. It is called as late as possible,
  /// because our messages explain a bad argument better than those of PyTorch's dispatcher.
  void leave_gradients_to_dispatcher() const;
  [[noreturn]] void fail_for_lack_of_memory() const;

  bool try_view(nb::handle object, bool writable, TensorView& view);
  int position_among(const char* name, nb::handle object,
                     std::initializer_list<const char*> choices) const;

  CallInProgress in_progress_;  ///< First, so that it outlasts the objects below.
  const char* op_;
  Checks check_;
  Gradients gradients_;
  Context context_;
  std::optional<TensorMemory> memory_;
  std::optional<bool> recording_;
  std::optional<Name> with_gradient_;  ///< The first argument that needs one.
  nb::handle first_tensor_;
  nb::handle written_tensor_;
  std::vector<Input> inputs_;        ///< Kept so that `given` can check `out` against them.
  std::vector<nb::object> adapted_;  ///< The adapter's tensors, which views point into.
};

}  // namespace tilewright::python
