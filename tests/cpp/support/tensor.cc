// Allocates and lays out the tensors of tests.
#include "support/tensor.h"

#include <algorithm>

#include "core/dtypes.h"
#include "core/reference.h"
#include "tilewright/context.h"

namespace tilewright::test {
namespace {

constexpr std::uint8_t poison = 0xff;

}  // namespace

Tensor::Tensor(DType dtype, const Dims& shape) : view_(nullptr, dtype, shape, device) {
  allocate(0);
}

Tensor::Tensor(DType dtype, const Dims& shape, const std::vector<double>& values)
    : Tensor(dtype, shape) {
  assign(values);
}

Tensor::Tensor(DType dtype, const Dims& shape, Random& random, Use use)
    : view_(nullptr, dtype, shape, device) {
  if (random.layout != Layout::any) {
    allocate(random.layout == Layout::shifted ? size_of(dtype) : 0);
    return;
  }
  if (random.one_in(2)) {
    Dims order = all_axes(shape.size());
    if (random.one_in(3)) {
      for (int i = 1; i < order.size(); ++i)
        std::swap(order[i], order[static_cast<int>(random.between(0, i))]);
    }
    int64_t stride = random.one_in(6) ? 2 : 1;
    for (int i = order.size() - 1; i >= 0; --i) {
      const auto axis = static_cast<int>(order[i]);
      const bool broadcast = use == Use::input && random.one_in(8);
      view_.strides[axis] = broadcast ? 0 : stride * (random.one_in(6) ? -1 : 1);
      if (!broadcast) stride *= std::max<int64_t>(shape[axis], 1) + random.pick({0, 0, 1, 16});
    }
  }
  allocate(random.pick<int64_t>({0, 0, 0, 1, size_of(dtype), 16, 32, 48}));
}

std::pmr::memory_resource* Tensor::memory() {
  // The default resource would align bytes to one, and some kernels stream only whole lines.
  static constexpr std::align_val_t line{64};
  static struct : std::pmr::memory_resource {
    void* do_allocate(std::size_t bytes, std::size_t) override {
      return ::operator new(bytes, line);
    }
    void do_deallocate(void* address, std::size_t, std::size_t) override {
      ::operator delete(address, line);
    }
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }
  } heap;
  return device.kind == DeviceKind::cuda ? gpu_memory : &heap;
}

void Tensor::allocate(int64_t misalignment) {
  if (element_count(view_) == 0) return;
  int64_t before = 0;
  int64_t after = 1;
  for (int axis = 0; axis < view_.rank(); ++axis) {
    const int64_t reach = (view_.shape[axis] - 1) * view_.strides[axis];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  const int64_t size = size_of(view_.dtype);
  storage_.assign(static_cast<std::size_t>(misalignment + ((before + after) * size)), poison);
  view_.data = storage_.data() + misalignment + (before * size);
}

void* Tensor::address_of(int64_t position) const {
  int64_t offset = 0;
  for (int axis = view_.rank() - 1; axis >= 0; --axis) {
    offset += position % view_.shape[axis] * view_.strides[axis];
    position /= view_.shape[axis];
  }
  return advanced(view_.data, offset * size_of(view_.dtype));
}

void Tensor::set(int64_t position, double value) {
  void* address = address_of(position);
  switch (view_.dtype) {
    case DType::float64: return write(address, value);
    case DType::float32: return write(address, static_cast<float>(value));
    case DType::float16:
      return write(address, static_cast<std::uint16_t>(formats::float16.encode(value)));
    case DType::bfloat16:
      return write(address, static_cast<std::uint16_t>(formats::bfloat16.encode(value)));
    default:
      with_bits_type(view_.dtype, [&]<class T>() {
        write(address, static_cast<T>(static_cast<int64_t>(value)));
      });
  }
}

void Tensor::fill(const std::function<double(int64_t)>& value_at) {
  for (int64_t i = 0, count = element_count(view_); i < count; ++i) set(i, value_at(i));
}

void Tensor::assign(const std::vector<double>& values) {
  fill([&](int64_t i) { return values.at(static_cast<std::size_t>(i)); });
}

std::vector<double> Tensor::values() const {
  synchronize();
  const Array<double> all = to_doubles(view_);
  return {all.begin(), all.end()};
}

bool Tensor::gaps_are_intact() {
  for (int64_t i = 0, count = element_count(view_); i < count; ++i) {
    std::fill_n(static_cast<std::uint8_t*>(address_of(i)), size_of(view_.dtype), poison);
  }
  return std::ranges::all_of(storage_, [](std::uint8_t byte) { return byte == poison; });
}

TensorView broadcast(const Tensor& value, const Dims& shape) {
  TensorView view(value.view().data, value.view().dtype, shape, value.view().device);
  for (int axis = 0; axis < view.rank(); ++axis) view.strides[axis] = 0;
  return view;
}

Tensor normal_tensor(DType dtype, const Dims& shape, Random& random) {
  Tensor tensor(dtype, shape, random);
  tensor.fill([&](int64_t) { return random.normal(); });
  return tensor;
}

double last_place(DType dtype, double value) {
  if (integers.contains(dtype)) return 0;
  if (dtype == DType::float64) return std::abs(value) * 0x1p-40;  // the references round too
  const int min_exponent = dtype == DType::float16 ? -14 : -126;
  int mantissa_bits = 23;
  if (dtype == DType::float16) mantissa_bits = 10;
  if (dtype == DType::bfloat16) mantissa_bits = 7;
  return std::ldexp(
      1.0, std::max(value == 0 ? min_exponent : std::ilogb(value), min_exponent) - mantissa_bits);
}

}  // namespace tilewright::test
