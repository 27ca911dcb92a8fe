"""Peers from other packages. Each function gives none if its package is not installed."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilewright as tw
from tilewright._formats import FORMATS, Format
from tilewright.bench.environment import Environment
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Peer

Sets = Sequence[Sequence[Any]]


def _if_installed(
    name: str, module: str, calls: Callable[[Any], list[Call]], less_precise: str | None = None
) -> dict[str, Peer]:
    """The import waits for the timing, which reports a peer that fails."""
    if not importlib.util.find_spec(module.partition(".")[0]):
        return {}
    return {name: Peer(lambda: calls(importlib.import_module(module)), less_precise=less_precise)}


def torch_scatter(name: str, sets: Sets, segments: int) -> dict[str, Peer]:
    def calls(module: Any) -> list[Call]:
        return over(partial(getattr(module, name), dim=0, dim_size=segments), sets)

    return _if_installed("torch_scatter", "torch_scatter", calls)


_TORCHAO_MX = "torchao.prototype.mx_formats.mx_tensor"
_TORCHAO_NVFP4 = "torchao.prototype.mx_formats.nvfp4_tensor"


def torchao_quantize(inputs: Sequence[Any], format: Format, env: Environment) -> dict[str, Peer]:
    """To one of the two 4-bit formats."""
    description = FORMATS[format]

    def calls(compiled: bool, module: Any) -> list[Call]:
        def quantize(x: Any) -> Any:
            if not description.has_tensor_scale:
                return module.to_mx(x, env.torch.float4_e2m1fn_x2, description.block)
            tensor_scale = module.per_tensor_amax_to_scale(x.abs().max())
            return module.nvfp4_quantize(x, description.block, tensor_scale), tensor_scale

        (function,) = env.compiled(quantize).values() if compiled else [quantize]
        return [partial(function, x) for x in inputs]

    source = _TORCHAO_NVFP4 if description.has_tensor_scale else _TORCHAO_MX
    peers = _if_installed("torchao", source, partial(calls, False))
    if env.compile_peers:
        peers |= _if_installed("torchao, compiled", source, partial(calls, True))
    return peers


def torchao_matmul(
    a: tw.MXTensor[Any], weights: Sequence[tw.MXTensor[Any]], env: Environment
) -> dict[str, Peer]:
    """With MXFP4 weights. Without FP4 units, it expands them on every call."""

    def calls(module: Any) -> list[Call]:
        torch = env.torch
        x = tw.mx_dequantize(a)

        def multiply(b: tw.MXTensor[Any]) -> Any:
            scale, block = b.scale.view(torch.float8_e8m0fnu), FORMATS[b.format].block
            return x @ module.to_dtype(b.data, scale, torch.float4_e2m1fn_x2, block, x.dtype).T

        return [partial(multiply, b) for b in weights]

    return _if_installed("torchao", _TORCHAO_MX, calls)


def humming_matmul(
    a: tw.MXTensor[Any], weights: Sequence[tw.MXTensor[Any]], env: Environment
) -> dict[str, Peer]:
    """On bfloat16 activations, with MXFP4 weights that it has repacked ahead of time."""

    def calls(module: Any) -> list[Call]:
        def layer_of(b: tw.MXTensor[Any]) -> Any:
            config = {"quant_method": "mxfp4"}
            layer = module.HummingLayer(*b.shape, config, torch_dtype=env.torch.bfloat16).cuda()
            layer.load_from_tensors({"weight": b.data, "weight_scale": b.scale})
            layer.transform()
            return layer

        x = tw.mx_dequantize(a, dtype="bfloat16")
        return [partial(layer_of(b), x) for b in weights]

    return _if_installed("humming", "humming.layer", calls) if env.is_gpu else {}


class Liger:
    """Liger's hyper-connection, with our signatures. It takes h_res untransposed, which changes the
    values but not the work."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def post(self, x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
        return self._module.liger_mhc_post_res(x, h_out, h_post, h_res)

    def pre(self, x: Any, transposed_weight: Any, scale: Any, bias: Any) -> tuple[Any, Any, Any]:
        h_pre, h_post, h_res = self._module.liger_mhc_coeffs(x, transposed_weight, bias, *scale)
        return self._module.liger_mhc_pre(x, h_pre), h_post, h_res

    def layer(self, x: Any, *parameters: Any) -> Any:
        h_in, h_post, h_res = self.pre(x, *parameters)
        return self.post(x, h_res, h_in, h_post)

    @staticmethod
    def parameters(weight: Any, scale: Any, bias: Any) -> tuple[Any, Any, Any]:
        return weight.T.bfloat16().contiguous(), scale, bias


def liger(
    calls: Callable[[Liger], list[Call]], env: Environment, projects: bool = True
) -> dict[str, Peer]:
    if not env.is_gpu:
        return {}
    return _if_installed(
        "Liger",
        "liger_kernel.transformers.functional",
        lambda module: calls(Liger(module)),
        "a bfloat16 weight" if projects else None,
    )
