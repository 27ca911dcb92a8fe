// Copies for the tensors that a back end's kernels cannot use where they lie.
#pragma once

#include <optional>

#include "core/scratch.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// An output in the layout that a kernel needs.
struct Output {
  MutableTensorView view;  ///< Where the kernel writes.

  /// The caller's tensor, if `view` stands in for it.
  std::optional<MutableTensorView> destination;
};

class Staging {
 public:
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  Scratch& scratch() { return scratch_; }

  /// `view`, or a copy of it if its last `dense_axes` axes are not row-major without gaps.
  TensorView input(const TensorView& view, int dense_axes);

  /// The same for an output, which `finish` must then see. `keep` copies its values to the
  /// stand-in.
  Output output(const MutableTensorView& view, int dense_axes, bool keep = false);

  /// A dense stand-in, whatever the layout of `view`.
  Output separate_output(const MutableTensorView& view);

  void finish(const Output& output) const;

 protected:
  explicit Staging(std::pmr::memory_resource& resource) : scratch_(resource) {}
  ~Staging() = default;

 private:
  /// Between two views of one shape and dtype that share no memory.
  virtual void copy(const TensorView& from, const MutableTensorView& to) const = 0;

  MutableTensorView take_like(const TensorView& view);

  Scratch scratch_;
};

/// Whether a device can read the elements at all: a GPU faults on one that is not aligned.
bool is_addressable(const TensorView& view);

}  // namespace tilewright
