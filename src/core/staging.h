// Copies of the tensors that a back end's kernels cannot use in their own layout. A *driver* is the
// code that carries out an operator on one back end, and a *stand-in* is a temporary tensor that
// the kernels write in place of an output.
#pragma once

#include <optional>
#include <vector>

#include "core/scratch.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The base of every back end's `Call`. A driver asks it for each tensor in the layout that the
/// kernels need. Each stand-in is copied to the caller's tensor after the driver has returned.
class Staging {
 public:
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  Scratch& scratch() { return scratch_; }

  /// Returns `view` if its last `dense_axes` axes are row-major without gaps and the device can
  /// address its elements, and otherwise a copy.
  TensorView input(const TensorView& view, int dense_axes);

  /// The same for an output. With `keep`, a stand-in starts with the output's values.
  MutableTensorView output(const MutableTensorView& view, int dense_axes, bool keep = false);

  /// Returns a dense stand-in, whatever the layout of `view`.
  MutableTensorView separate_output(const MutableTensorView& view);

  // The same for tensors that may be left out, for which they return `absent_tensor()`.
  TensorView optional_input(const std::optional<TensorView>& view, int dense_axes);
  MutableTensorView optional_output(const std::optional<MutableTensorView>& view, int dense_axes);

 protected:
  explicit Staging(std::pmr::memory_resource& resource) : scratch_(resource) {}
  ~Staging() = default;

  /// Copies each stand-in to the output that it stands for.
  void deliver_outputs() const {
    for (const StagedOutput& staged : staged_outputs_) copy(staged.stand_in, staged.destination);
  }

 private:
  struct StagedOutput {
    TensorView stand_in;
    MutableTensorView destination;
  };

  /// Copies between two views of one shape and dtype that share no memory.
  virtual void copy(const TensorView& from, const MutableTensorView& to) const = 0;

  MutableTensorView take_like(const TensorView& view);

  Scratch scratch_;
  std::vector<StagedOutput> staged_outputs_;
};

/// Stands for a tensor that was left out. Its data is null and its strides are zero, so each of its
/// rows is null too, however many axes number them.
MutableTensorView absent_tensor();

/// Whether a device can read the elements at all: a GPU faults on one that is not aligned.
bool is_addressable(const TensorView& view);

}  // namespace tilewright
