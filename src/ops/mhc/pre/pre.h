// mhc_coefficients, mhc_pre and mhc_post_pre, between the public functions and the back ends. They
// are one job, with or without a post step before it and a reduction after it.
#pragma once

#include "core/staging.h"
#include "ops/back_ends.h"
#include "ops/mhc/post/post.h"
#include "ops/mhc/sinkhorn/sinkhorn.h"

namespace tilewright::mhc {

inline constexpr const char* coefficients_name = "mhc_coefficients";
inline constexpr const char* pre_name = "mhc_pre";
inline constexpr const char* post_pre_name = "mhc_post_pre";

inline constexpr int max_mixes = max_streams * (max_streams + 2);

struct PreShape : Shape {
  int64_t mixes;  ///< R, the number of the weight's rows. Each row gives one logit.

  bool is_head() const { return mixes == streams; }

  /// Which scale multiplies a mix: 0 for those of h_pre, 1 for h_post and 2 for h_res.
  int64_t scale_of(int64_t mix) const { return std::min<int64_t>(mix / streams, 2); }
};

struct PreInputs {
  TensorView x;
  MhcParameters parameters;
  MhcOptions options;

  int token_axes() const { return x.rank() - 2; }
  PreShape shape() const { return {shape_of(x), parameters.weight.shape[0]}; }
};

struct PreSpecs {
  ResultSpec h_in;
  ResultSpec gates;  ///< For both h_pre and h_post.
  ResultSpec h_res;
  ResultSpec projection;
};

/// Checks the inputs, and returns the dtype and shape that each result must have.
PreSpecs check_inputs(Checks& check, const PreInputs& inputs);

/// Refuses the h_post or h_res called `name` if the weight is a head's, which gives h_pre alone.
void check_not_head(const Checks& check, const PreInputs& inputs, const char* name);

struct PostStep {
  PostInputs inputs;
  MutableTensorView new_x;  ///< It may be exactly `inputs.x`.
};

struct PreJob {
  const char* op;
  PreInputs inputs;  ///< After a post step, its `new_x` takes the place of `x`.
  MhcCoefficients out;
  std::optional<MutableTensorView> h_in = std::nullopt;
  std::optional<PostStep> post = std::nullopt;
};

/// Stages the parameters so that the scale, the bias and each row of the weight are contiguous.
MhcParameters staged(Staging& call, const MhcParameters& parameters);

/// The results, staged so that each token's part is contiguous. Unwanted ones have null data.
struct PreOutputs {
  PreOutputs(Staging& call, const PreJob& job);

  MutableTensorView h_in;
  MutableTensorView h_pre;
  MutableTensorView h_post;
  MutableTensorView h_res;
  MutableTensorView projection;
};

// A job has at least one token. D may be 0, which makes the projection and the mean square 0.
void run(cpu::Call& call, const PreJob& job);
void run(cuda::Call& call, const PreJob& job);

/// The magnitude of a coefficient counts the terms of the logits behind it.
struct PreReference {
  Array<Sum> h_in;
  Array<Sum> h_pre;
  Array<Sum> h_post;  ///< Empty for a head, like h_res.
  Array<Sum> h_res;
  Array<Sum> projection;
};

PreReference reference(const PreInputs& inputs);

}  // namespace tilewright::mhc
