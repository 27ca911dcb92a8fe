#pragma once

#include "cpu/call.h"
#include "ops/mhc/post/cpu/post_kernels.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc::on_cpu {

/// mhc_post, ready for workers to run on tiles that are at most `piece` columns wide.
class PostTiles {
 public:
  /// `out` is staged already. It may be exactly `inputs.x`.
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
