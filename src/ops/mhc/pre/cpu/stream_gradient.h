// The elementwise part of mhc_pre_backward, which its vector and AMX kernels share.
#pragma once

#include "ops/mhc/pre/cpu/pre_backward_kernels.h"
#include "ops/mhc/pre/cpu/row_fetcher.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Where a unit's columns of one token start in each tensor. Those of absent tensors are null.
template <class T>
struct TokenSlices {
  TokenSlices(const mhc::on_cpu::PreBackwardOperands& operands,
              const mhc::on_cpu::PreBackwardUnit& unit, int64_t token)
      : x(find(operands.x.at<T>(token), unit, operands.x_stride)),
        grad_x(find(operands.grad_x.at<T>(token), unit, operands.grad_x_stride)),
        grad_h_in(find(operands.grad_h_in.at<T>(token), unit, 0)),
        out(find(operands.out_x.at<T>(token), unit, operands.out_x_stride)) {}

  template <class U>
  static U* find(U* token, const mhc::on_cpu::PreBackwardUnit& unit, int64_t stride) {
    return token != nullptr ? token + (unit.stream * stride) + unit.tile.cols.begin : nullptr;
  }

  const T* x;
  const T* grad_x;
  const T* grad_h_in;
  T* out;
};

/// Writes a token's slice of the gradient of x, by the formula in pre_backward.h. `projected` is
/// the token's row of (f * dm) * weight.
template <class T>
[[gnu::flatten]] void write_stream_gradient(TokenSlices<T> slices,
                                            const mhc::on_cpu::TokenTerms& terms, int64_t stream,
                                            const float* projected, int64_t width, bool streaming) {
  const Pack h_pre = splat_pack(terms.h_pre[stream]);
  const Pack factor = splat_pack(terms.factor);
  // `pull` stays separate from `factor`, because their product could underflow.
  const Pack pull = splat_pack(-terms.pull);
  write_row<Order::natural>(slices.out, width, streaming, [&](int64_t at, auto count) {
    const auto get = [&](const auto* row) { return load<Order::natural>(row + at, count); };
    Pack sum = fma(factor * get(slices.x), pull, get(projected));
    if (slices.grad_h_in != nullptr) sum = fma(h_pre, get(slices.grad_h_in), sum);
    return slices.grad_x != nullptr ? sum + get(slices.grad_x) : sum;
  });
}

/// Returns a fetcher for everything that the unit will read of up to `count` tokens from `first`
/// on.
template <class T, int64_t count>
RowFetcher fetch_tokens(const mhc::on_cpu::PreBackwardOperands& operands,
                        const mhc::on_cpu::PreBackwardUnit& unit, int64_t first) {
  static_assert(3 * count <= RowFetcher::max_rows);
  RowFetcher fetcher(unit.tile.cols.size() * bytes_of<T>);
  for (int64_t token = first; token < min(first + count, unit.tile.rows.end); ++token) {
    const TokenSlices<T> slices(operands, unit, token);
    for (const T* row : {slices.x, slices.grad_x, slices.grad_h_in}) fetcher.add(row);
  }
  return fetcher;
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
