#include "ops/mx/cpu/activations.h"

#include <bit>

#include "ops/mx/cpu/convert.h"

namespace tilewright::mx {
namespace {

// A panel this deep stays in the L1 cache while its tokens are written one after another.
constexpr int64_t piece = 256;

/// Reads either kind of activations as float32.
class Reader {
 public:
  Reader(cpu::Call& call, const Activations& a)
      : widen_(call.kernels<MatmulKernels>().widen),
        dequantize_(call.kernels<DequantizeKernels>().dequantize) {
    if (const auto* plain = std::get_if<TensorView>(&a)) {
      dtype_ = plain->dtype;
      plain_ = Rows(call.input(*plain, 1), plain->rank() - 1);
    } else {
      packed_ = packed_rows(call, std::get<MXTensor>(a));
    }
  }

  void read(int64_t token, Range cols, float* out) const {
    if (packed_) {
      dequantize_({DType::float32, out, cols.size()}, packed_->at(token, cols.begin));
    } else {
      widen_({dtype_, plain_.at<std::byte>(token) + (cols.begin * size_of(dtype_)), cols.size()},
             out);
    }
  }

 private:
  decltype(MatmulKernels::widen) widen_;
  decltype(DequantizeKernels::dequantize) dequantize_;
  DType dtype_ = DType::float32;
  Rows plain_;
  std::optional<PackedRows> packed_;
};

void shuffle_block(const float* block, const Multiplier& multiplier, Word* words, int64_t stride) {
  const auto bits = [&](std::size_t slot) {
    return std::bit_cast<Word>(block[multiplier.order[slot]]);
  };
  if (multiplier.block_words == block_size) {
#pragma GCC unroll 32
    for (std::size_t slot = 0; slot < block_size; ++slot, words += stride) *words = bits(slot);
  } else {
#pragma GCC unroll 16
    for (std::size_t slot = 0; slot < block_size; slot += 2, words += stride) {
      *words = (bits(slot) >> 16) | (bits(slot + 1) & 0xffff0000);
    }
  }
}

}  // namespace

PackedActivations pack_activations(cpu::Call& call, const Activations& a, const Shape& shape,
                                   const Multiplier& multiplier, int64_t panel_tokens) {
  const Reader reader(call, a);
  const int64_t panels = ceil_div(shape.m, panel_tokens);
  const int64_t block_stride = multiplier.block_words * panel_tokens;
  const int64_t panel_stride = block_count(shape.k) * block_stride;
  Word* words = call.scratch().take<Word>(panel_stride, panels);

  const int64_t pieces = ceil_div(shape.k, piece);
  const Split split(panels * pieces,
                    call.hardware(4 * panels * panel_stride * bytes_of<Word>).workers);
  cpu::parallel_for(split.workers, [&](int64_t worker) {
    const Range share = split.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      const int64_t panel = unit / pieces;
      const Range cols = nth_part(unit % pieces, piece, shape.k);
      Word* first = words + (panel * panel_stride) + (cols.begin / block_size * block_stride);
      alignas(Scratch::alignment) std::array<float, piece> values{};
      for (int64_t lane = 0; lane < panel_tokens; ++lane) {
        const int64_t token = (panel * panel_tokens) + lane;
        if (token < shape.m) reader.read(token, cols, values.data());
        if (token == shape.m) values = {};
        for (int64_t block = 0; block < block_count(cols.size()); ++block) {
          shuffle_block(values.data() + (block * block_size), multiplier,
                        first + (block * block_stride) + lane, panel_tokens);
        }
      }
    }
  });
  return {words, panel_tokens, panel_stride, multiplier.block_words};
}

}  // namespace tilewright::mx
