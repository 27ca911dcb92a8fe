// The pass before the matrix kernel, on both tiers: it packs activations as bfloat16 terms, in the
// order in which weights decode.
#include "cuda/pack.cuh"
#include "ops/mx/format/cuda/codes.cuh"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// Reads elements k and k + 4 of a row as a bfloat16 pair, with zeros past the row's end. An
/// element times its block's scale is exact in bfloat16 from 2^-126 up. The matrix kernel applies
/// any tensor scale.
template <MXFormat format>
class MXRow {
 public:
  __device__ MXRow(const PackArgs& args, int64_t row, int /*term*/)
      : data_(row_at<const uint8_t>(args.data, row)),
        scales_(row_at<const uint8_t>(args.scale, row)) {}

  __device__ uint32_t pair(int64_t k, int64_t end) const {
    const float scale =
        block_scale_value<format>(k < end ? scales_[k / Run<format>::block_size] : 0);
    return to_bfloat16_pair(element_value<format>(k < end ? code(k) : 0) * scale,
                            element_value<format>(k + 4 < end ? code(k + 4) : 0) * scale);
  }

 private:
  __device__ uint32_t code(int64_t k) const {
    return Run<format>::bits == 4 ? data_[k >> 1] >> ((k & 1) * 4) : data_[k];
  }

  const uint8_t* data_;
  const uint8_t* scales_;
};

/// Reads one term of a row of floats. Term 0 is a value's leading 8 significant bits, and each
/// later term is the next 8.
template <class T>
class PlainRow {
 public:
  __device__ PlainRow(const PackArgs& args, int64_t row, int term)
      : values_(row_at<const T>(args.data, row)), term_(term) {}

  __device__ uint32_t pair(int64_t k, int64_t end) const {
    return term_of(k < end ? values_[k] : T{}) |
           (term_of(k + 4 < end ? values_[k + 4] : T{}) << 16);
  }

 private:
  __device__ uint32_t term_of(T element) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return element.bits;
    } else {
      float rest = widen(element);
      for (int term = 0; term < term_; ++term) take_term(rest);
      return take_term(rest);
    }
  }

  const T* values_;
  int term_;
};

/// Stores activations in the order of bfloat16_decoder.cuh, padded with zeros to whole chunks. A
/// thread writes four words of each token. Word t holds elements i and i + 4 of an octet in run t
/// of the chunk.
template <class Row>
__global__ void __launch_bounds__(pack_threads, blocks_up_to<pack_threads, pack_bound>)
    pack(const __grid_constant__ PackArgs args) {
  const unsigned groups = (args.chunks + pack_chunks - 1) / pack_chunks;
  const unsigned at_once = gridDim.x / groups;
  const unsigned unit = threadIdx.x % 16;
  const int64_t chunk = (blockIdx.x / at_once * pack_chunks) + (threadIdx.x / 16);
  const int64_t k = (chunk * chunk_size) + (unit / 4 * 8) + (unit % 4);
  uint4* panel = static_cast<uint4*>(args.panels) + (((2 * chunk) + (unit / 8)) * args.tokens * 8) +
                 (unit % 8);

  // The matrix kernel may start at once, since it only prefetches until this kernel is complete.
  allow_next_kernel();
  wait_for_previous_kernel();
  if (chunk >= args.chunks || (args.is_needed != nullptr && *args.is_needed == 0)) return;
#pragma unroll 1
  for (auto token = static_cast<int>(blockIdx.x % at_once); token < args.tokens;
       token += static_cast<int>(at_once)) {
    const int number = row_of_token(token, args.terms);
    const int source = args.sources != nullptr ? args.sources[number] : number;
    if (source < 0) continue;
    const Row row(args, args.first_row + source, token - (number * args.terms));
    const auto word = [&](int t) { return row.pair(k + (t * run_size), args.k); };
    store_vector(panel + (token * 8), uint4{word(0), word(1), word(2), word(3)});
  }
}

}  // namespace

Kernel<PackArgs> pack_kernel(DType dtype) {
  return with_float_type(dtype, [&]<class T>() { return entry<pack<PlainRow<T>>>(); });
}

Kernel<PackArgs> pack_kernel(MXFormat format) {
  return with_format(format, [&]<MXFormat from>() { return entry<pack<MXRow<from>>>(); });
}

}  // namespace tilewright::mx::on_cuda
