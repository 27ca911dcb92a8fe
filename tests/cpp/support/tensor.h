// A tensor for tests, which owns its memory and starts filled with NaNs.
#pragma once

#include <functional>
#include <memory_resource>
#include <vector>

#include "core/layout.h"
#include "support/random.h"

namespace tilewright::test {

/// Where new tensors are.
inline Device device;

/// Host memory that a GPU can use too; null in a build without CUDA.
inline std::pmr::memory_resource* gpu_memory = nullptr;

/// Owns exactly the memory that its view spans, so that sanitizers see any access beyond it. That
/// memory starts as 0xFF bytes, which are NaN in every float format.
class Tensor {
 public:
  enum class Use : std::uint8_t { input, output };

  /// Row-major.
  Tensor(DType dtype, const Dims& shape);
  Tensor(DType dtype, const Dims& shape, const std::vector<double>& values);

  /// Perhaps transposed, reversed, with gaps or misaligned; an input may also be broadcast.
  Tensor(DType dtype, const Dims& shape, Random& random, Use use = Use::input);

  Tensor(const Tensor&) = delete;
  Tensor(Tensor&&) = default;
  Tensor& operator=(const Tensor&) = delete;
  Tensor& operator=(Tensor&&) = default;
  ~Tensor() = default;

  const MutableTensorView& view() const { return view_; }
  operator TensorView() const { return view_; }
  operator MutableTensorView() const { return view_; }

  /// Positions are row-major.
  void set(int64_t position, double value);
  void fill(const std::function<double(int64_t)>& value_at);
  void assign(const std::vector<double>& values);

  /// Waits for a GPU.
  std::vector<double> values() const;

  /// Overwrites the elements, and returns whether everything between them was left alone.
  bool gaps_are_intact();

 private:
  static std::pmr::memory_resource* memory();
  void allocate(int64_t misalignment);
  void* address_of(int64_t position) const;

  std::pmr::vector<std::uint8_t> storage_{memory()};
  MutableTensorView view_;
};

/// One value at every position.
TensorView broadcast(const Tensor& value, const Dims& shape);

/// Standard normal values in a random layout.
Tensor normal_tensor(DType dtype, const Dims& shape, Random& random);

/// The distance from `value` to the next one that the dtype holds.
double last_place(DType dtype, double value);

}  // namespace tilewright::test
