// Views of tensors: the form in which every operator takes its inputs and outputs.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "tilewright/dtype.h"

namespace tilewright {

/// A shape or its strides. It never allocates; more than `max_rank` entries throw `ValueError`.
class Dims {
 public:
  static constexpr int max_rank = 12;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](int axis) const { return values_[static_cast<std::size_t>(axis)]; }
  std::int64_t& operator[](int axis) { return values_[static_cast<std::size_t>(axis)]; }

  void push_back(std::int64_t value) {
    if (size_ == max_rank) throw_too_many_axes();
    (*this)[size_++] = value;
  }

  friend bool operator==(const Dims& left, const Dims& right);

 private:
  [[noreturn]] static void throw_too_many_axes();

  int size_ = 0;
  std::array<std::int64_t, max_rank> values_{};
};

/// The strides of a row-major tensor without gaps.
Dims contiguous_strides(const Dims& shape);

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A view of memory that the caller owns. `data` points at element [0, ..., 0] and may have any
/// alignment. Strides count elements and may be zero or negative.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  Dims shape;
  Dims strides;

  BasicTensorView() = default;

  /// A row-major tensor without gaps.
  BasicTensorView(Void* first, DType type, const Dims& extents, Device where = {})
      : BasicTensorView(first, type, extents, contiguous_strides(extents), where) {}

  BasicTensorView(Void* first, DType type, const Dims& extents, const Dims& steps,
                  Device where = {})
      : data(first), dtype(type), device(where), shape(extents), strides(steps) {}

  /// A mutable view converts to a read-only one.
  template <std::same_as<void> Mutable>
  BasicTensorView(const BasicTensorView<Mutable>& other)
      : BasicTensorView(other.data, other.dtype, other.shape, other.strides, other.device) {}

  int rank() const { return shape.size(); }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace tilewright
