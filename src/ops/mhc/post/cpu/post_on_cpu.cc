// Carries out mhc_post on the CPU.
#include "ops/mhc/post/cpu/post_tiles.h"
#include "ops/mhc/post/post_plan.h"

namespace tilewright::mhc {

using namespace on_cpu;

void run(cpu::Call& call, const PostInputs& inputs, const MutableTensorView& out_view) {
  const Shape shape = inputs.shape();
  const MutableTensorView out = call.output(out_view, 1);

  Hardware hardware = call.hardware(2 * byte_count(inputs.x));
  hardware.fast_memory =
      std::max(hardware.fast_memory, column_bytes(shape, inputs.x.dtype));  // any n works
  const RowPlan plan = make_post_plan(shape, inputs.x.dtype, hardware);
  const bool streaming = call.should_stream(out, cpu::Stores::rows_in_turn, {inputs.x.data});
  const PostTiles post(call, inputs, out, streaming, plan.piece, plan.split.workers);
  cpu::for_each_tile(plan, [&](int64_t worker, Tile tile) { post.run(worker, tile); });
}

}  // namespace tilewright::mhc
