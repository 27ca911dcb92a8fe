// The CPU kernel of mx_dequantize.
#include "ops/mx/convert/cpu/dequantize_kernels.h"
#include "ops/mx/format/cpu/decode.h"

namespace tilewright::mx::on_cpu {
namespace {

using namespace simd;

template <MXFormat format, class T>
[[gnu::flatten]] void dequantize_row(StoredRow in, T* out, int64_t length, bool streaming) {
  // An element times its block's scale is exact, so the tensor scale causes the only rounding.
  const auto decode = [&](const std::uint8_t* codes, const std::uint8_t* scales, int64_t at) {
    const Pack values = decode_pack<format>(codes, scales, at);
    return describe(format).has_tensor_scale ? values * splat_pack(in.tensor_scale) : values;
  };
  streaming =
      streaming && length % decode_step == 0 && reinterpret_cast<std::intptr_t>(out) % 16 == 0;
  for (; length >= decode_step; length -= decode_step) {
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < decode_step; at += pack_size) {
      const Pack values = decode(in.data, in.scale, at);
      streaming ? stream<Order::natural>(out + at, values)
                : store<Order::natural>(out + at, values);
    }
    in.data += data_bytes(format, decode_step);
    in.scale += block_count(format, decode_step);
    out += decode_step;
  }
  if (length == 0) return;
  const PaddedStep<format> last(in.data, in.scale, length);
  for_each_pack({0, length}, [&](int64_t at, auto count) {
    store<Order::natural>(out + at, decode(last.codes, last.scales, at), count);
  });
}

template <class T>
void dequantize(const FloatRow& out, StoredRow in) {
  with_format(in.format, [&]<MXFormat format>() {
    dequantize_row<format>(in, static_cast<T*>(out.values), out.length, out.streaming);
  });
}

constexpr DequantizeKernels dequantize_kernels{.dequantize = TILEWRIGHT_BY_FLOAT_TYPE(dequantize)};

}  // namespace
}  // namespace tilewright::mx::on_cpu

TILEWRIGHT_EXPORT_KERNELS(mx::on_cpu::dequantize_kernels);
