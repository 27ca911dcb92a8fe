// Reads tensors as float64 for the references.
#include "core/reference.h"

#include "core/dtypes.h"
#include "core/rows.h"

namespace tilewright {
namespace {

double value_at(const void* address, DType dtype) {
  if (integers.contains(dtype)) {
    return with_integer_type(dtype,
                             [&]<class T>() { return static_cast<double>(read<T>(address)); });
  }
  switch (dtype) {
    case DType::float64: return read<double>(address);
    case DType::float32: return read<float>(address);
    case DType::float16: return formats::float16.decode(read<std::uint16_t>(address));
    case DType::bfloat16: return formats::bfloat16.decode(read<std::uint16_t>(address));
    default: return read<std::uint8_t>(address);
  }
}

}  // namespace

Array<double> to_doubles(const TensorView& view) {
  Array<double> values(element_count(view));
  const Rows elements(view, view.rank());
  auto cursor = elements.from<std::byte>(0);
  for (int64_t i = 0; i < values.size(); ++i) values[i] = value_at(cursor.next(), view.dtype);
  return values;
}

}  // namespace tilewright
