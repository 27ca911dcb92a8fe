#include "ops/mx/convert/cpu/convert_kernels.h"
#include "ops/mx/format/cpu/decode.h"

namespace tilewright::mx {
namespace {

using namespace simd;

template <MXFormat format, class T>
[[gnu::flatten]] void dequantize_row(PackedRow in, T* out, int64_t length, bool streaming) {
  const auto decode = [&](const std::uint8_t* block, int64_t at, Pack scale) {
    return decode_pack<format>(block + data_bytes(format, at)) * scale;
  };
  streaming =
      streaming && length % block_size == 0 && reinterpret_cast<std::intptr_t>(out) % 16 == 0;
  for (; length >= block_size; length -= block_size) {
    const Pack scale = scale_value(*in.scale++);
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < block_size; at += pack_size) {
      const Pack values = decode(in.data, at, scale);
      streaming ? stream<Order::natural>(out + at, values)
                : store<Order::natural>(out + at, values);
    }
    in.data += data_bytes(format, block_size);
    out += block_size;
  }
  if (length == 0) return;
  const PaddedWeights<format> last(in.data, in.scale, length);
  for_each_pack({0, length}, [&](int64_t at, auto count) {
    store<Order::natural>(out + at, decode(last.codes, at, scale_value(*in.scale)), count);
  });
}

template <class T>
void dequantize(const FloatRow& out, PackedRow in) {
  with_format(in.format, [&]<MXFormat format>() {
    dequantize_row<format>(in, static_cast<T*>(out.values), out.length, out.streaming);
  });
}

constexpr DequantizeKernels dequantize_kernels{.dequantize = TILEWRIGHT_BY_FLOAT_TYPE(dequantize)};

}  // namespace
}  // namespace tilewright::mx

TILEWRIGHT_EXPORT_KERNELS(mx::dequantize_kernels);
