// mx_fit, which chooses the codes and scales of a model's weights. It is internal, and CPU only.
//
// mx_quantize takes each block's scale from its largest magnitude, and rounds each element alone.
// mx_fit tries several scales for each block, and keeps the one with the least *loss*. A row's loss
// is |e|^2, where e is what rounding changed.
//
// With `Feedback` it runs GPTQ (Frantar et al., 2022). The loss is then e^T H e, where the Hessian
// H holds the second moments of the layer's inputs, so the loss is the error of the layer's output.
// Columns are rounded one after another, and each makes up for the errors of those before it.
#pragma once

#include "ops/back_ends.h"
#include "ops/checked.h"
#include "ops/mx/format/mx_format.h"

namespace tilewright::mx {

inline constexpr const char* fit_name = "mx_fit";

struct Feedback {
  /// int64 [K]: the columns, in the order of rounding. A block's columns must stay together.
  TensorView order;

  /// float32 [K, K]: the lower triangular F with F^T F = H, where H's rows and columns are in that
  /// order. The part above the diagonal is not read.
  TensorView factor;
};

struct FitInputs {
  TensorView weight;  ///< float32 [N, K], in whole blocks, and already divided by any tensor scale.
  MXFormat format;
  std::optional<Feedback> feedback = std::nullopt;
};

/// A block with a NaN or an Inf gets the scale that means NaN.
template <class Part>
struct FitResults {
  Part data;
  Part scale;
};

FitResults<ResultSpec> check_inputs(Checks& check, const FitInputs& inputs);
void check_results_and_run(const Checked<FitInputs>& checked,
                           const FitResults<MutableTensorView>& out, const Context& context);

void run_fit(cpu::Call& call, const FitInputs& inputs, const FitResults<MutableTensorView>& out);

}  // namespace tilewright::mx
