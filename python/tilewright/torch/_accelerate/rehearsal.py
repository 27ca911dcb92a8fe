"""Whether a replacement computes what the installed transformers does.

A version number cannot say that of a later release. So both classes run as a miniature of each
module: its settings, with small random parameters and stand-ins for its sublayers.
"""

import zlib
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from tilewright.torch._accelerate.deepseek_v4 import FOR_ATTENTION, REPLACEMENTS

_WIDTH = 3


def _normal(name: str, *shape: int) -> torch.Tensor:
    """The same values for the same name."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _sublayer(name: str, hidden_states: torch.Tensor, **others: torch.Tensor | None) -> object:
    """Stands in for a sublayer. The result depends on its name, and on each argument's name."""
    terms = (_normal(key, 1) * value for key, value in others.items() if value is not None)
    result = torch.sin(hidden_states * _normal(name, _WIDTH) + sum(terms))
    return (result, None) if name == "self_attn" else result


def _connection(name: str, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    mixes = x @ _normal(name, _WIDTH, x.shape[-2] + 1)
    return mixes[..., 0].tanh(), mixes[..., 1:].tanh(), x.mean(-2)


def _stand_in(name: str, child: nn.Module, n: int) -> Callable[..., object]:
    if name == "input_norm":
        return _miniature(child, type(child), n)
    return partial(_connection if name.endswith("_hc") else _sublayer, name)


def _miniature(module: nn.Module, kind: type[nn.Module], n: int) -> nn.Module:
    miniature = kind.__new__(kind)
    nn.Module.__init__(miniature)
    parts = vars(miniature)
    parts |= {k: v for k, v in vars(module).items() if not k.startswith("_") and k != "forward"}
    parts |= {name: _stand_in(name, child, n) for name, child in module.named_children()}
    for name, parameter in module.named_parameters(recurse=False):
        parts[name] = _normal(name, len(parameter), *[n * _WIDTH] * (parameter.ndim - 1))
    parts |= {"training": True, "gradient_checkpointing": False}  # Training shows any dropout.
    return miniature


def rehearse(module: nn.Module) -> None:
    """Raises unless the module's class and its replacement agree."""
    n = getattr(module, "hc_mult", 4)
    names = ["input_ids", "any_other", *FOR_ATTENTION] if hasattr(module, "self_attn") else []
    arguments = {name: _normal(f"value of {name}", 1) for name in names}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        want, got = (
            _miniature(module, kind, n).forward(_normal("x", 1, 2, n, _WIDTH), **arguments)
            for kind in (type(module), REPLACEMENTS[type(module)])
        )
    message = "it computes something other than the hyper-connection that tilewright knows"
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, msg=message)
