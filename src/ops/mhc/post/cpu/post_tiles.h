// Runs mhc_post's CPU kernel tile by tile, for mhc_post itself and for mhc_post_pre.
#pragma once

#include "cpu/call.h"
#include "ops/mhc/post/cpu/post_kernels.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc::on_cpu {

/// Holds what workers need to run mhc_post on tiles that are at most `piece` columns wide.
class PostTiles {
 public:
  /// `out` must be staged already. It may be exactly `inputs.x`.
  PostTiles(cpu::Call& call, const PostInputs& inputs, const MutableTensorView& out, bool streaming,
            int64_t piece, int64_t workers);

  void run(int64_t worker, Tile tile) const { kernels_.post(operands_, tile, buffers_[worker]); }

  const PostOperands& operands() const { return operands_; }

 private:
  const PostKernels& kernels_;
  PostOperands operands_;
  cpu::WorkerBuffers<std::byte> buffers_;
};

}  // namespace tilewright::mhc::on_cpu
