"""DeepSeek-V4's modules on tilewright's kernels.

They keep the originals' names, by which device maps and sharding policies find a layer.
"""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from tilewright._mhc import mhc_pre
from tilewright._types import OneOrSeveral
from tilewright.torch._hyper_connection import add_to_streams

# The parameters that a decoder layer passes on to its attention. They differ between versions of
# transformers, and follow self, hidden_states and input_ids.
FOR_ATTENTION = list(inspect.signature(original.DeepseekV4DecoderLayer.forward).parameters)[3:-1]


def _pre(
    x: Tensor, norm: Any, weight: Tensor, scale: Tensor, bias: Tensor, **options: Any
) -> OneOrSeveral:
    norm_eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return mhc_pre(x, weight.float(), scale.float(), bias.float(), norm_eps=norm_eps, **options)


class DeepseekV4HyperConnection(original.DeepseekV4HyperConnection):
    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.input_norm, self.fn, self.scale, self.base
        h_in, h_post, h_res = _pre(
            hidden_streams, *parts, iters=self.hc_sinkhorn_iters, eps=self.hc_eps
        )
        return h_post, h_res, h_in


class DeepseekV4HyperHead(original.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        parts = self.input_norm, self.hc_fn, self.hc_scale, self.hc_base
        h_in: Tensor = _pre(x, *parts, eps=self.eps)
        return h_in


class DeepseekV4DecoderLayer(original.DeepseekV4DecoderLayer):  # type: ignore[no-untyped-call]
    # Both connections are called as modules, and not fused with the step before them: their hooks
    # may be what fetches their weights.
    def forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        if len(args) > len(FOR_ATTENTION):
            raise TypeError(f"{type(self).__name__} got too many positional arguments")
        named = dict(zip(FOR_ATTENTION, args, strict=False))
        h_post, h_res, h_in = self.attn_hc(hidden_states)
        h_out, _ = self.self_attn(hidden_states=self.input_layernorm(h_in), **named, **kwargs)
        x = add_to_streams(hidden_states, h_res, h_out, h_post)
        h_post, h_res, h_in = self.ffn_hc(x)
        h_out = self.mlp(self.post_attention_layernorm(h_in), input_ids=input_ids)
        return add_to_streams(x, h_res, h_out, h_post)


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    ours.__bases__[0]: ours
    for ours in (DeepseekV4HyperConnection, DeepseekV4HyperHead, DeepseekV4DecoderLayer)
}
