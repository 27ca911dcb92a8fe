// Carries out mhc_coefficients, mhc_pre and mhc_post_pre on the CPU. pre_plan.h defines groups,
// blocks and pieces.
//
// A block of up to 16 tokens stays in the L2 cache from its projection to its reduction, so memory
// is read once. (On AMX a block is longer, and wide tokens are read twice.) The block's Sinkhorn
// iterations run side by side, one token in each vector lane.
#include "ops/mhc/pre/pre.h"

#include "ops/mhc/post/cpu/post_tiles.h"
#include "ops/mhc/pre/cpu/coefficient_kernels.h"
#include "ops/mhc/pre/cpu/pre_amx_kernels.h"
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

namespace tilewright::mhc {

using namespace on_cpu;

namespace {

class PreRun {
 public:
  PreRun(cpu::Call& call, const PreJob& job)
      : call_(call),
        options_(job.inputs.options),
        shape_(job.inputs.shape()),
        axes_(job.inputs.token_axes()),
        parameters_(staged(call, job.inputs.parameters)),
        new_x_(job.post ? call.output(job.post->new_x, 1) : MutableTensorView()),
        x_(job.post ? TensorView(new_x_) : call.input(job.inputs.x, 1)),
        out_(call, job),
        amx_(amx_kernels_for<AmxProjectionKernels>(shape_)),
        plan_(make_plan()),
        operands_{.dtype = x_.dtype,
                  .shape = shape_,
                  .x = Rows(x_, axes_),
                  .x_stride = x_.strides[axes_],
                  .upcoming = Rows(x_, axes_),
                  .upcoming_stride = x_.strides[axes_],
                  .weight = static_cast<const float*>(parameters_.weight.data),
                  .weight_stride = parameters_.weight.strides[0]} {
    if (amx_ != nullptr) {
      amx_buffers_ = call.scratch().take<AmxProjectionBuffer>(plan_.split.workers);
    } else {
      buffers_ = call.scratch().take<ProjectionBuffer>(plan_.split.workers);
    }
    if (job.post) {
      post_.emplace(call, job.post->inputs, new_x_, /*streaming=*/false, projection_piece,
                    plan_.split.workers);
      operands_.upcoming = post_->operands().x;
      operands_.upcoming_stride = post_->operands().x_stride;
    }
  }

  void run() { plan_.shares_tokens ? share_pieces() : share_tokens(); }

 private:
  using BlockTotals = std::array<double, max_block*(max_mixes + 1)>;

  int64_t totals_per_token() const { return shape_.mixes + 1; }

  PrePlan make_plan() const {
    // A multiply-add takes about as long as moving a quarter of a byte.
    const Hardware hardware = call_.hardware(byte_count(parameters_.weight) +
                                             (element_count(x_) * (shape_.mixes + 8) / 4));
    return amx_ != nullptr ? make_amx_pre_plan(shape_, hardware)
                           : make_pre_plan(shape_, x_.dtype, hardware);
  }

  /// Each worker takes whole tokens through every step.
  void share_tokens() const {
    cpu::for_each_run(plan_.split, plan_.block / plan_.group, [&](int64_t worker, Range groups) {
      double* totals = amx_ != nullptr ? amx_buffers_[worker].totals : buffers_[worker].totals;
      const int64_t end = std::min(groups.end * plan_.group, shape_.tokens);
      for (int64_t first = groups.begin * plan_.group; first < end; first += plan_.block) {
        const Range tokens{first, std::min(first + plan_.block, end)};
        std::fill_n(totals, tokens.size() * totals_per_token(), 0.0);
        for (int64_t piece = 0; piece < plan_.pieces; ++piece)
          project(worker, tokens, piece, totals);
        for (int64_t at = first; at < tokens.end; at += max_block) {
          finish({at, std::min(at + max_block, tokens.end)},
                 totals + ((at - first) * totals_per_token()));
        }
      }
    });
  }

  /// With few tokens, workers project separate pieces, so that each reads only part of the weight.
  /// The pieces are then added in order, which gives the same bits as `share_tokens`.
  void share_pieces() {
    const int64_t per_piece = shape_.tokens * totals_per_token();
    auto* partial = call_.scratch().take<double>(plan_.pieces, per_piece);
    cpu::for_each_unit(plan_.split, [&](int64_t worker, int64_t unit) {
      const int64_t piece = unit / plan_.blocks;
      const Range tokens = nth_part(unit % plan_.blocks, plan_.block, shape_.tokens);
      double* totals = partial + (piece * per_piece) + (tokens.begin * totals_per_token());
      std::fill_n(totals, tokens.size() * totals_per_token(), 0.0);
      project(worker, tokens, piece, totals);
    });

    const Split split(shape_.tokens, call_.hardware(byte_count(x_)).workers);
    cpu::parallel_for(split.workers, [&](int64_t worker) {
      const Range share = split.share(worker);
      for (int64_t first = share.begin; first < share.end; first += max_block) {
        const Range tokens{first, std::min(first + max_block, share.end)};
        BlockTotals totals;
        for (int64_t k = 0; k < tokens.size() * totals_per_token(); ++k) {
          const double* parts = partial + (first * totals_per_token()) + k;
          double total = 0;
          for (int64_t piece = 0; piece < plan_.pieces; ++piece) total += parts[piece * per_piece];
          totals[k] = total;
        }
        finish(tokens, totals.data());
      }
    });
  }

  /// mhc_post_pre writes each piece of the new streams just before it projects that piece, which is
  /// then still in the cache.
  void project(int64_t worker, Range tokens, int64_t piece, double* totals) const {
    const Tile tile{tokens, nth_part(piece, projection_piece, shape_.width)};
    if (post_) post_->run(worker, tile);
    if (amx_ != nullptr) return amx_->project(operands_, tile, amx_buffers_ + worker, totals);
    call_.kernels<ProjectionKernels>().project(operands_, tile, buffers_ + worker, totals);
  }

  /// Projects again a token whose products with the weight may have overflowed or vanished in
  /// float32, an error that the sigmoid would hide. No float16 is that large or small, so x is
  /// float32 or bfloat16.
  void project_in_float64(int64_t token, double* totals) const {
    const Streams x = streams_.at(token);
    std::fill_n(totals, shape_.mixes, 0.0);
    for (int64_t k = 0; k < x.count * x.width; ++k) {
      const void* element =
          advanced(x.first, ((k / x.width * x.stride) + (k % x.width)) * size_of(x.dtype));
      const double value = x.dtype == DType::float32
                               ? read<float>(element)
                               : formats::bfloat16.decode(read<std::uint16_t>(element));
      for (int64_t r = 0; r < shape_.mixes; ++r) {
        totals[r] += value * read<float>(operands_.weight + (r * operands_.weight_stride) + k);
      }
    }
  }

  /// Computes all the results of up to `max_block` tokens from their projections.
  void finish(Range tokens, double* totals) const {
    const int64_t n = shape_.streams;
    const int64_t mixes = shape_.mixes;
    const auto flat = static_cast<double>(std::max<int64_t>(n * shape_.width, 1));
    PerToken values[max_mixes + 1];
    std::fill_n(values, mixes + 1, PerToken{});
    for (int64_t t = 0; t < tokens.size(); ++t, totals += totals_per_token()) {
      const double mean_square = totals[mixes] / flat;
      const double factor = 1 / std::sqrt(mean_square + options_.norm_eps);
      if (std::isnormal(mean_square) && (mean_square > 0x1p180 || factor > 0x1p90)) {
        project_in_float64(tokens.begin + t, totals);
      }
      for (int64_t r = 0; r < mixes; ++r) values[r].of[t] = static_cast<float>(totals[r] * factor);
      values[mixes].of[t] = static_cast<float>(factor);
    }

    const auto& kernels = call_.kernels<SinkhornKernels>();
    kernels.write(projection_, tokens, values);
    const SinkhornBlock block{tokens.size(), n, options_};
    call_.kernels<CoefficientKernels>().gates(block, parameters_, values);
    if (!shape_.is_head()) kernels.sinkhorn(block, values + (2 * n));
    kernels.write(h_pre_, tokens, values);
    kernels.write(h_post_, tokens, values + n);
    kernels.write(h_res_, tokens, values + (2 * n));

    for (int64_t t = 0; h_in_.present && t < tokens.size(); ++t) {
      float h_pre[max_streams];
      for (int64_t j = 0; j < n; ++j) h_pre[j] = values[j].of[t];
      call_.kernels<ReduceKernels>().combine(streams_.at(tokens.begin + t), h_pre,
                                             h_in_.rows.at<void>(tokens.begin + t), streaming_);
    }
  }

  cpu::Call& call_;
  MhcOptions options_;
  PreShape shape_;
  int axes_;
  MhcParameters parameters_;
  MutableTensorView new_x_;
  TensorView x_;
  PreOutputs out_;
  const AmxProjectionKernels* amx_;  ///< Null if the vector kernels are used.
  PrePlan plan_;
  ProjectionOperands operands_;
  ProjectionBuffer* buffers_ = nullptr;
  AmxProjectionBuffer* amx_buffers_ = nullptr;
  std::optional<PostTiles> post_;
  StreamsByToken streams_{x_};
  MutableTable h_in_{out_.h_in, axes_, shape_.width};
  MutableTable h_pre_{out_.h_pre, axes_, shape_.streams};
  MutableTable h_post_{out_.h_post, axes_, shape_.streams};
  MutableTable h_res_{out_.h_res, axes_, shape_.streams * shape_.streams};
  MutableTable projection_{out_.projection, axes_, shape_.mixes + 1};
  bool streaming_ = call_.should_stream(out_.h_in, cpu::Stores::row_by_row);
};

}  // namespace

void run(cpu::Call& call, const PreJob& job) { PreRun(call, job).run(); }

}  // namespace tilewright::mhc
