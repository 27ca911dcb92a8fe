// One random mx_matmul against its reference, for the suites of every back end.
#pragma once

#include "support/random.h"
#include "tilewright/mx.h"

namespace tilewright::test {

/// Whether a test has chosen a tile of the Hopper tier, so that its operands must suit that tier.
bool forces_hopper_tile();

/// Any format, but none with a tensor scale if the Hopper tier must take the product.
MXFormat random_activation_format(Random& random);

/// An exact product of activations [rows..., K] and weights [n, K], where K is the least from `k`
/// that both formats allow. All else is random, as the weights' format is if none is given.
void check_matmul(Random& random, const Dims& rows, int64_t n, int64_t k,
                  std::optional<MXFormat> format = std::nullopt);

/// A fast product of Gaussian e4m3 activations [m, k] and e2m1 weights [n, k].
void check_fast(Random& random, int64_t m, int64_t n, int64_t k);

}  // namespace tilewright::test
