// mhc_post, between the public function and the back ends.
#pragma once

#include <optional>

#include "core/reference.h"
#include "ops/back_ends.h"
#include "ops/mhc/streams.h"
#include "tilewright/context.h"

namespace tilewright::mhc {

inline constexpr const char* post_name = "mhc_post";

struct PostInputs {
  TensorView x;
  std::optional<TensorView> h_res;
  TensorView h_out;
  TensorView h_post;

  int token_axes() const { return x.rank() - 2; }
  Shape shape() const { return shape_of(x); }
};

void check_inputs(Checks& check, const PostInputs& inputs);

/// Checks the inputs.
ResultSpec result_spec(const PostInputs& inputs);

void run(cpu::Call& call, const PostInputs& inputs, const MutableTensorView& out);
void run(cuda::Call& call, const PostInputs& inputs, const MutableTensorView& out);

Array<Sum> reference(const PostInputs& inputs);

}  // namespace tilewright::mhc
